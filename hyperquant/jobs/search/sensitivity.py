"""Estimates what each scheme would add to the KL divergence in each layer, from one pass forward and one back.

Near the source, the divergence is half the squared error weighted by the Fisher information: the squared gradient of
the log-likelihood of tokens drawn from the model's own predictions. One gradient serves every scheme. Weights' rounding
errors are all but independent, so for them the diagonal is enough.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from hyperquant.jobs.search import simulate
from hyperquant.model.anatomy import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.balance import balancing_factors
from hyperquant.quantize.algorithms.dispatch import scaling_groups
from hyperquant.runtime.reader import read_by_layer, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample

Costs = dict[str, dict[str, float]]
"""By layer, and then by scheme."""
# Roughly the share of the weights' error that GPTQ leaves. The trials correct the estimates as a whole.
_LEFT_BY_GPTQ = 0.5


@torch.no_grad()
def measure_costs(
    plan: Plan,
    wanted: Mapping[Layer, Collection[str]],
    batches: list[list[Sample]],
    device: torch.device,
    scratch: Path,
    step: Callable[[], None],
) -> Costs:
    """It holds one block at a time, and each block's inputs wait in `scratch`. `step` is called twice for each."""
    skeleton = Skeleton(plan.source, plan.anatomy, device, plan.request.trust_remote_code)
    skeleton.load_ends(read_tensors(plan.source, plan.anatomy.outside))
    stream, blocks = Stream(skeleton, batches), range(len(plan.anatomy.blocks))

    def load(index: int) -> None:
        skeleton.load_block(
            index, read_by_layer(plan.source, plan.anatomy.blocks[index], plan.anatomy.layers_in(index))
        )

    for index in blocks:
        torch.save(stream.outputs, scratch / str(index))
        load(index)
        stream.advance(index)
        skeleton.drop_block(index)
        step()
    gradients, costs = _gradients_at_the_end(stream), Costs()
    tokens = sum(len(sample) for batch in batches for sample in batch)
    for index in reversed(blocks):
        stream.outputs = torch.load(scratch / str(index), device, weights_only=True)
        load(index)
        tally = _Tally(plan, skeleton, index, wanted)
        with tally:
            for number, (args, kwargs) in enumerate(stream.calls(index)):
                gradients[number] = _gradient_before(skeleton.blocks[index], args, kwargs, gradients[number])
        # The one moment in a block at which a GPU is waited for.
        sums = iter(
            torch.stack([cost for x in tally.layers for cost in tally.costs(x)]).tolist() if tally.layers else ()
        )
        costs |= {x.name: {name: next(sums) / (2 * tokens) for name in wanted[x]} for x in tally.layers}
        skeleton.drop_block(index)
        step()
    return costs


def _gradients_at_the_end(stream: Stream) -> list[torch.Tensor]:
    randomness, gradients = torch.Generator().manual_seed(0), []
    stream.outputs = tree_map_only(torch.Tensor, lambda output: output.detach().requires_grad_(), stream.outputs)
    with torch.enable_grad():
        for output, logits in zip(stream.outputs, stream.logits(), strict=True):
            rows = logits.flatten(0, 1).float()
            draws = torch.rand(len(rows), 1, generator=randomness).to(rows.device)
            drawn = torch.searchsorted(rows.detach().softmax(-1).cumsum_(-1), draws)[:, 0].clamp(max=rows.shape[1] - 1)
            gradients += torch.autograd.grad(cross_entropy(rows, drawn, reduction="sum"), _hidden(output))
    return gradients


def _gradient_before(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any], after: torch.Tensor) -> torch.Tensor:
    kwargs = dict(kwargs)
    hidden = (args[0] if args else kwargs.pop("hidden_states")).detach().requires_grad_()
    with torch.enable_grad():
        before: torch.Tensor = torch.autograd.grad(_hidden(block(hidden, *args[1:], **kwargs)), hidden, after)[0]
    return before


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


class _Tally(ExitStack):
    """Gathers one block's sums while gradients pass through it."""

    def __init__(self, plan: Plan, skeleton: Skeleton, index: int, wanted: Mapping[Layer, Collection[str]]) -> None:
        super().__init__()
        self._wanted, self._left = wanted, _LEFT_BY_GPTQ if "gptq" in plan.recipe.algorithm else 1
        layers = plan.anatomy.layers_in(index)
        self.layers = {layer: skeleton.module(layer) for layer in layers if layer in wanted}
        self._fisher: dict[Layer, torch.Tensor] = {}
        self._input_power: dict[Layer, Any] = defaultdict(int)
        self._input_costs: dict[tuple[Layer, Any], Any] = defaultdict(int)
        self._last: tuple[Any, Any] = None, None
        # The layers that balance will scale, each with the power of the weights that read the same input.
        self._weight_power: dict[Layer, torch.Tensor] = {}
        by_path = {skeleton.path_in_block(layer): layer for layer in self.layers}
        paths = {layer: path for path, layer in by_path.items()}
        for group in scaling_groups(plan, layers, paths, any_scheme=True) if "balance" in plan.recipe.algorithm else ():
            readers = [by_path[path] for path in group["layers"]]
            power = torch.stack([self.layers[x].weight.float().square().sum(0) for x in readers]).sum(0)
            self._weight_power |= dict.fromkeys(readers, power)
        for layer, module in self.layers.items():
            self.enter_context(module.register_forward_pre_hook(lambda _, args, x=layer: self._watch_input(x, args[0])))
            self.enter_context(module.register_forward_hook(lambda _, args, out, x=layer: self._watch(x, args[0], out)))

    def costs(self, layer: Layer) -> list[torch.Tensor]:
        """For each wanted scheme. An expert that saw no token costs nothing."""
        if layer not in self._fisher:
            return [self.layers[layer].weight.new_zeros((), dtype=torch.float32)] * len(self._wanted[layer])
        factors = self._factors(layer, self._input_power[layer])
        weight, fisher = self.layers[layer].weight * factors, (self._fisher[layer] / factors.square()).flatten()
        return [
            self._left * (fisher @ simulate.squared_weight_error(weight, name).flatten())
            + self._input_costs[layer, simulate.activation_format(name)]
            for name in self._wanted[layer]
        ]

    def _factors(self, layer: Layer, input_power: torch.Tensor) -> torch.Tensor:
        if layer not in self._weight_power:
            return torch.ones_like(input_power)
        return balancing_factors(input_power, self._weight_power[layer])

    def _watch_input(self, layer: Layer, inputs: torch.Tensor) -> torch.Tensor:
        """Layers that read one tensor round it alike, so its cost is counted once, with their gradients summed."""
        if inputs is self._last[0]:
            return self._last[1]  # type: ignore[no-any-return]
        tokens = inputs.detach().flatten(0, -2)

        def add_costs(gradient: torch.Tensor) -> None:
            factors = self._factors(layer, _power(tokens))
            balanced, slopes = tokens / factors, gradient.flatten(0, -2) * factors
            for kind in filter(None, set(map(simulate.activation_format, self._wanted[layer]))):
                # A token's errors add up before they are squared: beside an outlier, all its values round to zero.
                effects = torch.linalg.vecdot(slopes, simulate.input_error(balanced, *kind))
                self._input_costs[layer, kind] += effects.square().sum()

        # A view of its own has these layers' gradient alone, even if the residual stream reads the tensor too.
        self._last = inputs, (view := inputs.view_as(inputs))
        view.register_hook(add_costs)
        return view

    def _watch(self, layer: Layer, inputs: torch.Tensor, output: torch.Tensor) -> None:
        tokens = inputs.detach().flatten(0, -2)

        def add_fisher(gradient: torch.Tensor) -> None:
            squares = gradient.flatten(0, -2).float().square().T @ tokens.float().square()
            self._fisher[layer] = self._fisher[layer].add_(squares) if layer in self._fisher else squares
            self._input_power[layer] += _power(tokens)

        output.register_hook(add_fisher)


def _power(tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(tokens.float()).square_().sum(0)
