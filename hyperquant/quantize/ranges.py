"""Observes the range of activations. A static scale depends on nothing else, whatever the scheme."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hyperquant.model.anatomy import Layer
from hyperquant.runtime.skeleton import Skeleton


class Ranges:
    """For each layer, a tensor of the least and the greatest value seen."""

    def __init__(self, inputs: dict[Layer, torch.Tensor], outputs: dict[Layer, torch.Tensor]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    @contextmanager
    def observing(self, skeleton: Skeleton, inputs_of: list[Layer], outputs_of: list[Layer]) -> Iterator[None]:
        def watch_input(layer: Layer) -> Any:
            return lambda _module, args: self._widen(self.inputs, layer, args[0])

        def watch_output(layer: Layer) -> Any:
            return lambda _module, _args, output: self._widen(self.outputs, layer, output)

        with ExitStack() as hooks:
            for layer in inputs_of:
                hooks.enter_context(skeleton.module(layer).register_forward_pre_hook(watch_input(layer)))
            for layer in outputs_of:
                hooks.enter_context(skeleton.attention_operand(layer).register_forward_hook(watch_output(layer)))
            yield
        self._last = None

    def lend_to_idle_experts(self, layers: list[Layer]) -> list[Layer]:
        """Gives each expert that saw no token the widest range of its peers, and returns those layers."""
        idle = [layer for layer in layers if layer.role == "expert" and layer not in self.inputs]
        for layer in idle:
            peers = [seen for peer, seen in self.inputs.items() if (peer.role, peer.leaf) == ("expert", layer.leaf)]
            self.inputs[layer] = torch.stack(torch.stack(peers).aminmax())
        return idle

    def _widen(self, ranges: dict[Layer, torch.Tensor], layer: Layer, values: torch.Tensor) -> None:
        if values.numel() == 0:
            return
        # q, k and v read one tensor, and so do gate and up.
        if self._last is None or self._last[0] is not values:
            self._last = values, torch.stack(values.aminmax())
        seen = self._last[1]
        ranges[layer] = torch.stack(torch.cat([ranges[layer], seen]).aminmax()) if layer in ranges else seen
