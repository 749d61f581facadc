"""Mixes each group of 32 input channels by a Hadamard matrix, so that no outlier takes up a group's whole range.

The weights are stored rotated, and the engine rotates each layer's input as it runs. The plan says in which layers.
"""

from collections import defaultdict
from typing import Any

import torch

from hyperquant.planning.online_rotation import SIZE
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.stream import OncePerInput
from hyperquant.schemes import hadamard


class OnlineRotation(Algorithm):
    def apply(self, block: Block) -> None:
        matrix = hadamard.sylvester(SIZE).to(self.device)
        # Layers that read one tensor go on reading one, which is how later algorithms know them.
        rotated = OncePerInput(lambda inputs: hadamard.rotate(inputs, matrix))
        linears = [block.skeleton.module(layer) for layer in block.layers if layer in self.plan.rotated_inputs]
        for linear in linears:
            linear.weight.data = hadamard.rotate(linear.weight, matrix)
            linear.register_forward_pre_hook(lambda _linear, args: rotated(args[0]), prepend=True)
        if block.has_moments and self.plan.needs_hessians:
            _rotate_hessians(block.moments, linears, matrix)

    def quark_config(self) -> Any:
        return specs.online_rotation(SIZE, sorted(layer.name for layer in self.plan.rotated_inputs))


def _rotate_hessians(hessians: dict[Any, torch.Tensor], linears: list[Any], matrix: torch.Tensor) -> None:
    """Layers that shared one go on sharing it, unless only some of them are rotated."""
    readers_by_hessian = defaultdict(list)
    for linear in linears:
        if linear in hessians:
            readers_by_hessian[id(hessians[linear])].append(linear)
    for readers in readers_by_hessian.values():
        rotated = hadamard.rotate(hadamard.rotate(hessians[readers[0]], matrix).T, matrix)
        hessians.update(dict.fromkeys(readers, rotated))


ALGORITHM = OnlineRotation
