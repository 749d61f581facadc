"""Estimates what each scheme would add to the KL divergence in each layer, from one pass forward and one back.

One gradient gives the Fisher information for every scheme. Weights' rounding errors are all but independent, so for
them its diagonal is enough.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hyperquant.analysis import simulate
from hyperquant.config.catalog import declarations
from hyperquant.model.layer import Layer
from hyperquant.model.scaling import fixed_readers, norm_before_experts, scaling_groups
from hyperquant.planning import online_rotation
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import UNDECIDED
from hyperquant.quantize.algorithms.balance import balancing_factors, weight_power
from hyperquant.runtime.backward import gradient_before, gradients_at_the_end, there_and_back
from hyperquant.runtime.reader import read_block, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.schemes import hadamard
from hyperquant.text.tokens import Sample

Costs = dict[str, dict[str, float]]
"""By layer, and then by scheme."""
# Roughly the share of the weights' error that GPTQ and its kin leave. The trials correct the estimates as a whole.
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
    """Returns the KL divergence that each of the `wanted` schemes would add in each layer, for a token of `batches`.

    It holds one block at a time on `device`, and each block's inputs wait in `scratch`. `step` is called twice for
    each block.
    """
    skeleton = Skeleton.of(plan, device)
    skeleton.load_outside(read_tensors(plan.source, plan.anatomy.outside))
    stream = Stream(skeleton, batches)
    tokens = sum(len(sample) for batch in batches for sample in batch)

    def load(index: int) -> None:
        skeleton.load_block(index, read_block(plan.source, plan.anatomy, index, device))

    way_back = there_and_back(stream, load, scratch, step)
    gradients = gradients_at_the_end(stream)
    costs: Costs = {}
    for index in way_back:
        with _BlockStatistics(plan, skeleton, index, wanted) as statistics:
            for number, call in enumerate(stream.calls(index)):
                gradients[number] = gradient_before(skeleton.blocks[index], call, gradients[number])
        costs.update(statistics.costs(tokens))
    return costs


class _BlockStatistics(ExitStack):
    """Gathers one block's sums while gradients pass through it. Leaving the context removes its hooks."""

    def __init__(self, plan: Plan, skeleton: Skeleton, index: int, wanted: Mapping[Layer, Collection[str]]) -> None:
        self._inputs_as = plan.inputs_as
        super().__init__()
        assert plan.choices is not None
        self._wanted = wanted
        self._bits = plan.choices.bits
        self._share_of_weight_error = _LEFT_BY_GPTQ if plan.feeds_errors_forward else 1
        self._modules = {layer: skeleton.module(layer) for layer in plan.anatomy.layers_in(index) if layer in wanted}

        self._rotatable: frozenset[Layer] = frozenset()
        if any(declarations()[name].rotates_inputs for name in plan.choices.request.recipe.algorithm):
            as_mxfp4 = dict.fromkeys(self._modules, "mxfp4")
            self._rotatable = online_rotation.rotatable_layers(plan.request, plan.source, as_mxfp4)

        self._fisher: dict[Layer, torch.Tensor] = {}
        self._input_power: dict[Layer, Any] = defaultdict(int)
        self._input_costs: dict[tuple[Layer, Any], Any] = defaultdict(int)
        self._last_input: Any = None
        self._last_view: Any = None
        self._weight_power: dict[Layer, torch.Tensor] = {}
        if any(algorithm.balances_powers for algorithm in plan.algorithms):
            self._weight_power = self._power_of_balanced_weights(plan, index)

        for layer, module in self._modules.items():
            self.enter_context(module.register_forward_pre_hook(partial(self._watch_input, layer)))
            self.enter_context(module.register_forward_hook(partial(self._watch_output, layer)))

    def costs(self, tokens: int) -> Costs:
        """Returns the block's costs for one token, given how many `tokens` passed through it."""
        costs: Costs = {layer.name: {} for layer in self._modules}
        sums = {}
        for layer in self._modules:
            for scheme, total in self._summed_costs(layer).items():
                sums[layer.name, scheme] = total
        if sums:
            # The one moment in a block at which a GPU is waited for.
            totals = torch.stack(list(sums.values())).tolist()
            for (name, scheme), value in zip(sums, totals, strict=True):
                costs[name][scheme] = value / (2 * tokens)
        return costs

    def _summed_costs(self, layer: Layer) -> dict[str, torch.Tensor]:
        """The layer's weighted squared error over all tokens, by scheme."""
        module = self._modules[layer]
        if layer not in self._fisher:
            # An expert that saw no token costs nothing.
            return dict.fromkeys(self._wanted[layer], module.weight.new_zeros((), dtype=torch.float32))
        factors = self._factors(layer, self._input_power[layer])
        weight = module.weight * factors
        fisher = (self._fisher[layer] / factors.square()).flatten()
        sums = {}
        for scheme in self._wanted[layer]:
            weight_cost = fisher @ simulate.squared_weight_error(weight, scheme, self._bits).flatten()
            input_cost = self._input_costs[layer, self._rounding_of_inputs(layer, scheme)]
            sums[scheme] = self._share_of_weight_error * weight_cost + input_cost
        return sums

    def _power_of_balanced_weights(self, plan: Plan, index: int) -> dict[Layer, torch.Tensor]:
        """The layers that balance will scale, each with the power of all the weights that read the same input."""
        powers = {}
        layers = plan.anatomy.layers_in(index)
        groups = scaling_groups(layers, dict.fromkeys(self._modules, UNDECIDED))
        # Each expert's own tokens stand in for the block's.
        if (shared := norm_before_experts(layers)) and not fixed_readers(shared, self._modules, plan.selection.kept):
            groups.append(shared)
        for group in groups:
            readers = [reader for reader in group.readers if reader in self._modules]
            powers.update(dict.fromkeys(readers, weight_power(self._modules[reader] for reader in readers)))
        return powers

    def _factors(self, layer: Layer, input_power: torch.Tensor) -> torch.Tensor:
        """What balance would multiply the layer's columns by."""
        if layer not in self._weight_power:
            return torch.ones_like(input_power)
        return balancing_factors(input_power, self._weight_power[layer])

    def _watch_input(self, layer: Layer, _module: Any, args: tuple[torch.Tensor, ...]) -> Any:
        """Layers that read one tensor round it alike, so its cost is counted once, with their gradients summed."""
        inputs = args[0]
        if not torch.is_grad_enabled():
            return inputs  # As in an indexer, whose choice of keys has no gradient.
        if inputs is not self._last_input:
            tokens = inputs.detach().flatten(0, -2)
            self._last_input = inputs
            # A view of its own has these layers' gradient alone, even if the residual stream reads the tensor too.
            self._last_view = inputs.view_as(inputs)
            self._last_view.register_hook(partial(self._add_input_costs, layer, tokens))
        return self._last_view

    def _add_input_costs(self, layer: Layer, tokens: torch.Tensor, gradient: torch.Tensor) -> None:
        factors = self._factors(layer, _power(tokens))
        balanced = tokens / factors
        slopes = gradient.flatten(0, -2) * factors
        for activation_format, is_rotated in {self._rounding_of_inputs(layer, name) for name in self._wanted[layer]}:
            if activation_format is None:
                continue
            if is_rotated:
                matrix = hadamard.sylvester(online_rotation.SIZE)
                errors = simulate.rounding_error(hadamard.rotate(balanced, matrix), *activation_format)
                errors = hadamard.rotate(errors, matrix)
            else:
                errors = simulate.rounding_error(balanced, *activation_format)
            # A token's errors add up before they are squared: beside an outlier, all its values round to zero.
            effects = torch.linalg.vecdot(slopes, errors)
            self._input_costs[layer, (activation_format, is_rotated)] += effects.square().sum()

    def _rounding_of_inputs(self, layer: Layer, scheme: str) -> tuple[Any, bool]:
        """The scheme's format for activations, and whether this layer's would be rotated first."""
        as_served = simulate.activation_format(self._inputs_as(scheme, layer.kind) or "")
        return as_served, layer in self._rotatable and online_rotation.is_mxfp4(scheme)

    def _watch_output(self, layer: Layer, _module: Any, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if output.requires_grad:
            tokens = args[0].detach().flatten(0, -2)
            output.register_hook(partial(self._add_fisher, layer, tokens))

    def _add_fisher(self, layer: Layer, tokens: torch.Tensor, gradient: torch.Tensor) -> None:
        squares = gradient.flatten(0, -2).float().square().T @ tokens.float().square()
        if layer in self._fisher:
            self._fisher[layer].add_(squares)
        else:
            self._fisher[layer] = squares
        self._input_power[layer] += _power(tokens)


def _power(tokens: torch.Tensor) -> torch.Tensor:
    """Each channel's sum of squares, with every token scaled to length 1."""
    return torch.nn.functional.normalize(tokens.float()).square_().sum(0)
