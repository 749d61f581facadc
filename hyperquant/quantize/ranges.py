"""Observes the range of activations. A static scale depends on nothing else, whatever the scheme."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from hyperquant.model.layer import Layer
from hyperquant.runtime.skeleton import Skeleton


class Ranges:
    """For each layer, a tensor of the least and the greatest value seen."""

    def __init__(self, inputs: dict[Layer, torch.Tensor], outputs: dict[Layer, torch.Tensor]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    @contextmanager
    def observing(self, skeleton: Skeleton, inputs_of: list[Layer], outputs_of: list[Layer]) -> Iterator[None]:
        """Widens the ranges by all that passes through these layers while the context lasts."""
        with ExitStack() as hooks:
            for layer in inputs_of:
                module = skeleton.module(layer)
                hooks.enter_context(module.register_forward_pre_hook(partial(self._see_input, layer)))
            for layer in outputs_of:
                for module in skeleton.attention_operands(layer):
                    hooks.enter_context(module.register_forward_hook(partial(self._see_output, layer)))
            yield
        self._last = None

    def lend_to_idle_experts(self, layers: list[Layer]) -> list[Layer]:
        """Gives each expert that saw no token the widest range of its peers, and returns those layers."""
        idle = [layer for layer in layers if layer.role == "experts" and layer not in self.inputs]
        for layer in idle:
            peers = [seen for peer, seen in self.inputs.items() if peer.role == "experts" and peer.leaf == layer.leaf]
            self.inputs[layer] = torch.stack(torch.stack(peers).aminmax())
        return idle

    def _see_input(self, layer: Layer, _module: Any, args: tuple[torch.Tensor, ...]) -> None:
        self._widen(self.inputs, layer, args[0])

    def _see_output(self, layer: Layer, _module: Any, _args: Any, output: torch.Tensor) -> None:
        self._widen(self.outputs, layer, output)

    def _widen(self, ranges: dict[Layer, torch.Tensor], layer: Layer, values: torch.Tensor) -> None:
        if values.numel() == 0:
            return
        # q, k and v read one tensor, and so do gate and up.
        if self._last is None or self._last[0] is not values:
            self._last = values, torch.stack(values.aminmax())
        seen = self._last[1]
        if layer in ranges:
            seen = torch.stack(torch.cat([ranges[layer], seen]).aminmax())
        ranges[layer] = seen
