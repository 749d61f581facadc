"""Compares a block of the export with the source's, part by part, where both are in the same basis.

An algorithm may move a factor between a part's layers, but the part's output stays as it was. So that is where the
errors are read. Each is weighted by the gradient there, which makes it a share of the KL divergence.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hyperquant.analysis.groups import Group, Part, parts_of
from hyperquant.core.measurements import KV_CACHE
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.runtime.backward import run_with_gradients
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Call

Sums = dict[Group, Any]
"""For each group, the sums over the tokens of the squares and of the fourth powers of its effect on the loss."""
_Place = tuple[Layer, str | int]
"""A writer's "input" or "output", or a projection's operand of attention, by its number."""


class BlockProbe:
    """Holds what one block of the source computed for one batch, and the gradient at each such place."""

    def __init__(self, plan: Plan, index: int, call: Call) -> None:
        self._index = index
        self._call = call
        self._may_be_rescaled = bool(plan.recipe.algorithm)
        self._parts = parts_of(plan, index)
        self._routers = [layer for layer in plan.anatomy.layers_in(index) if layer.projection == "router"]
        self._routing: dict[Layer, Any] = {}
        self._cache = Group(index, "attention", KV_CACHE, ())
        cached = (*plan.selection.kv_layers, *plan.selection.unscaled_cache, *plan.selection.q_layers)
        self._cached_layers = [layer for layer in cached if layer.block == index]
        self._values: dict[_Place, torch.Tensor] = {}
        self._gradients: dict[_Place, torch.Tensor] = {}
        self._seen: dict[_Place, torch.Tensor] = {}
        self._sums: Sums = defaultdict(float)

    def trace(self, source: Skeleton, after: torch.Tensor) -> torch.Tensor:
        """Runs the source's block, carries the gradient `after` it back, and returns the gradient before it."""
        with ExitStack() as hooks:
            for _, writer, module in self._writers(source):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._keep_input, (writer, "input"))))
                hooks.enter_context(module.register_forward_hook(partial(self._keep_output, (writer, "output"))))
            for place, module in self._operands(source):
                hooks.enter_context(module.register_forward_hook(partial(self._keep_output, place)))
            for router in self._routers:
                hooks.enter_context(source.module(router).register_forward_hook(partial(self._keep_routing, router)))
            hidden, output = run_with_gradients(source.blocks[self._index], self._call)
        before, *gradients = torch.autograd.grad(
            output, [hidden, *self._values.values()], after, materialize_grads=True
        )
        self._gradients = dict(zip(self._values, gradients, strict=True))
        # Their graph would keep the block's weights in memory.
        self._values = {place: value.detach() for place, value in self._values.items()}
        return before

    def watch_unrounded_cache(self, export: Skeleton) -> None:
        """Call this before the export's block is loaded, which is when its keys and values get their rounding."""
        for place, module in self._operands(export):
            module.register_forward_hook(partial(self._see_output, place))

    def errors(self, model: Skeleton, with_cache: bool) -> Sums:
        """Runs the block of a quantized `model` on the source's input. Each part starts from the source's values."""
        self._sums = defaultdict(float)
        with ExitStack() as hooks:
            for part, writer, module in self._writers(model):
                see_input = partial(self._see_input, (writer, "input"))
                hooks.enter_context(module.register_forward_pre_hook(see_input, prepend=True))
                hooks.enter_context(module.register_forward_hook(partial(self._compare_output, part, writer)))
            for router in self._routers:
                hooks.enter_context(model.module(router).register_forward_hook(partial(self._route_as_source, router)))
            if with_cache:
                for place, module in self._operands(model):
                    hooks.enter_context(module.register_forward_hook(partial(self._compare_cache, place)))
            args, kwargs = self._call
            model.blocks[self._index](*args, **kwargs)
        return self._sums

    def _writers(self, model: Skeleton) -> Iterator[tuple[Part, Layer, Any]]:
        for part in self._parts:
            for writer in part.writers:
                yield part, writer, model.module(writer)

    def _operands(self, model: Skeleton) -> Iterator[tuple[_Place, Any]]:
        for layer in self._cached_layers:
            for number, module in enumerate(model.attention_operands(layer)):
                yield (layer, number), module

    def _keep_input(self, place: _Place, _module: Any, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        self._values[place] = args[0].view_as(args[0])
        return self._values[place]

    def _keep_output(self, place: _Place, _module: Any, _args: Any, output: torch.Tensor) -> torch.Tensor:
        self._values[place] = output
        # Some blocks add to it in place.
        return output.clone()

    def _keep_routing(self, router: Layer, _module: Any, _args: Any, output: Any) -> None:
        self._routing[router] = tree_map_only(torch.Tensor, torch.Tensor.detach, output)

    def _route_as_source(self, router: Layer, _module: Any, _args: Any, _output: Any) -> Any:
        """A near tie could send a token to another expert, whose outputs could then not be paired with the source's."""
        return self._routing[router]

    def _see_input(self, place: _Place, _module: Any, args: tuple[torch.Tensor, ...]) -> None:
        self._seen[place] = args[0]

    def _see_output(self, place: _Place, _module: Any, _args: Any, output: torch.Tensor) -> None:
        self._seen[place] = output

    def _compare_output(self, part: Part, writer: Layer, _module: Any, _args: Any, output: torch.Tensor) -> Any:
        """The error that was in the writer's input already is that of the part's first layers."""
        expected = self._values.get((writer, "output"))
        # Where no router is known, a near tie can still send a token to another expert.
        if expected is None or expected.shape != output.shape:
            return output
        effects = self._effects((writer, "output"), output.float() - expected)
        if part.first and part.last:
            place = (writer, "input")
            inherited = self._effects(place, self._seen[place] * self._factors(place) - self._values[place])
            self._sums[part.first] += _powers(inherited)
            effects -= inherited
        group = part.last or part.first
        assert group is not None
        self._sums[group] += _powers(effects)
        return expected.clone()

    def _compare_cache(self, place: _Place, _module: Any, _args: Any, rounded: torch.Tensor) -> torch.Tensor:
        """Takes the rounding back, so that it is not counted for the projections too."""
        unrounded = self._seen[place]
        errors = (rounded.float() - unrounded) * self._factors(place)
        self._sums[self._cache] += _powers(self._effects(place, errors))
        return unrounded

    def _effects(self, place: _Place, errors: torch.Tensor) -> torch.Tensor:
        """For each token, how much these errors change the loss."""
        return torch.linalg.vecdot(self._gradients[place].float(), errors).flatten()  # type: ignore[no-any-return]

    def _factors(self, place: _Place) -> torch.Tensor:
        """For each channel, what turns the export's value into the source's. An export does not record it."""
        seen = self._seen[place].flatten(0, -2).float()
        if not self._may_be_rescaled:
            return seen.new_ones(seen.shape[-1])
        expected = self._values[place].flatten(0, -2).float()
        # Each token gets the same say, or the first, which is often a thousand times larger, would decide alone.
        lengths = expected.norm(dim=1, keepdim=True).clamp(min=1e-20)
        factors: torch.Tensor = (expected / lengths).norm(dim=0) / (seen / lengths).norm(dim=0).clamp(min=1e-20)
        return factors


def _powers(effects: torch.Tensor) -> torch.Tensor:
    squares = effects.square()
    return torch.stack([squares.sum(), squares.square().sum()])
