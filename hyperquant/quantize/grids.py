"""The values that a layer's weights can take: a type's own values, times a scale, shifted by a zero point."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.quark_adapter import nvfp4
from hyperquant.quantize.quark_adapter.rounding import under_its_scale
from hyperquant.schemes.small_floats import FLOATS, LARGEST_FP8, SmallFloat, power_below

Rounding = Callable[[torch.Tensor], torch.Tensor]

_INTEGER_RANGES = {"int8": (-128, 127), "int4": (-8, 7), "uint4": (0, 15)}


class Grid(NamedTuple):
    """The scale and the zero point of each row's groups. The scale is in the type that it is stored in."""

    scale: torch.Tensor
    zero: torch.Tensor
    second: float = 1
    """nvfp4's scale for the whole layer. `scale` includes it."""

    @property
    def step(self) -> torch.Tensor:
        """The scale, fit to divide by: a small float's is zero over a group of zeros."""
        return self.scale.float().clamp(min=torch.finfo(torch.float32).tiny)


def observed_grids(linears: Sequence[Any], scheme: Scheme) -> list[Grid]:
    """For each of Quark's layers that read one input, the grid that spans its weights."""
    grids = []
    if scheme.two_stage:
        second = nvfp4.second_scale([linear.weight for linear in linears])
        for linear in linears:
            scale = nvfp4.spanning_scales(linear.weight, scheme, second)
            grids.append(Grid(scale, torch.zeros_like(scale), second))
        return grids
    for linear in linears:
        quantizer = linear.weight_quantizer
        quantizer.observe(under_its_scale(linear, linear.weight))
        scale = _by_row(quantizer.scale, linear.out_features)
        zero = _by_row(quantizer.zero_point.float(), linear.out_features)
        grids.append(Grid(scale, zero.expand_as(scale)))
    return grids


def keep_grid(linear: Any, scheme: Scheme, grid: Grid) -> None:
    """Has the layer exported on this grid, which is its observed one or another of that shape."""
    quantizer = linear.weight_quantizer
    if scheme.two_stage:
        nvfp4.keep_scales(linear, grid.scale, grid.second)
    elif scheme.per != "tensor":
        quantizer.scale = grid.scale.reshape_as(quantizer.scale).to(quantizer.scale.dtype)
    if scheme.weights == "uint4":
        quantizer.zero_point = grid.zero.reshape_as(quantizer.zero_point).to(quantizer.zero_point.dtype)


def rounding_to(kind: str) -> Rounding:
    """A function that rounds FP32 values to the nearest of this type, such as "int4". It may overwrite them."""
    if kind in _INTEGER_RANGES:
        return partial(_to_integers, *_INTEGER_RANGES[kind])
    if kind == "fp8_e4m3":
        return _to_fp8
    return partial(_to_small_floats, FLOATS[kind])


def centred_zero(middle: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """The zero point of uint4 that puts the `middle` of a group's weights in the middle of its grid."""
    low, high = _INTEGER_RANGES["uint4"]
    return ((low + high) / 2 - middle / step).round_().clamp_(low, high)


def _to_integers(low: int, high: int, values: torch.Tensor) -> torch.Tensor:
    return values.round_().clamp_(low, high)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).float()


def _to_small_floats(kind: SmallFloat, values: torch.Tensor) -> torch.Tensor:
    power = power_below(values.clamp_(-kind.largest, kind.largest))
    step = power.clamp_(min=kind.least_normal).mul_(2.0**-kind.mantissa_bits)
    return values.div_(step).round_().mul_(step)


def _by_row(values: torch.Tensor, rows: int) -> torch.Tensor:
    if values.numel() == 1:
        return values.expand(rows, 1)
    return values.reshape(rows, -1)
