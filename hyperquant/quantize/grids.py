"""The values that a layer's weights can take: a type's own values, times a scale, shifted by a zero point.

An algorithm starts from the grid that spans the weights, may try other candidates, and leaves its choice with Quark.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.quark_adapter.rounding import under_its_scale
from hyperquant.schemes.small_floats import FLOATS, LARGEST_FP4, LARGEST_FP8, SmallFloat, power_below

Rounding = Callable[[torch.Tensor], torch.Tensor]

_INTEGER_RANGES = {"int8": (-128, 127), "int4": (-8, 7), "uint4": (0, 15)}
_SHARES_OF_THE_RANGE = (1.02, 0.995, 0.97, 0.945, 0.92, 0.895, 0.87, 0.84)
# Steps of an E4M3 scale from the one that puts a group's largest weight at 6. Four or five steps up, it lands on 4.
_STEPS_OF_AN_FP8_SCALE = (-2, -1, 0, 1, 2, 4, 5, 6)
_LARGEST_E4M3_CODE = 126
# FP16 still holds it.
_LEAST_SCALE = 2.0**-23
_LEAST_FP8 = 2.0**-9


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
    if scheme.two_stage:
        return _two_stage_grids([linear.weight for linear in linears], scheme)
    grids = []
    for linear in linears:
        quantizer = linear.weight_quantizer
        quantizer.observe(under_its_scale(linear, linear.weight))
        scale = _by_row(quantizer.scale, linear.out_features)
        zero = _by_row(quantizer.zero_point.float(), linear.out_features)
        grids.append(Grid(scale, zero.expand_as(scale)))
    return grids


def _two_stage_grids(weights: list[torch.Tensor], scheme: Scheme) -> list[Grid]:
    """These matrices share their second scale, which has room for error feedback to widen a group.

    It is a power of two, so that 16 bits hold every rounded weight exactly.
    """
    largest = torch.stack([weight.abs().max() for weight in weights]).max().float().clamp(min=1e-20)
    second = float((2 * largest / (LARGEST_FP4 * LARGEST_FP8)).log2().ceil().exp2())
    grids = []
    for weight in weights:
        in_groups = weight.float().unflatten(1, (-1, scheme.group_size)).abs().amax(2)
        first = (in_groups / (LARGEST_FP4 * second)).clamp_(min=_LEAST_FP8).to(torch.float8_e4m3fn).float()
        grids.append(Grid(first * second, torch.zeros_like(first), second))
    return grids


def keep_grid(linear: Any, scheme: Scheme, grid: Grid) -> None:
    """Has the layer exported on this grid, which is its observed one or another of that shape."""
    quantizer = linear.weight_quantizer
    if scheme.two_stage:
        # Quark works both stages out from the largest weights that it has seen, so it is shown some that give these.
        of_groups, of_scales = quantizer
        group_size = linear.in_features // grid.scale.shape[1]
        of_groups.observe((LARGEST_FP4 * grid.scale).repeat_interleave(group_size, 1))
        of_scales.observe(grid.scale.new_full((1, 1), LARGEST_FP4 * LARGEST_FP8 * grid.second))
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


def candidate_grids(scheme: Scheme, dtype: torch.dtype, tiles: torch.Tensor, widest: Grid) -> Grid:
    """Grids of [tiles, candidates, rows] for weights of [tiles, group, rows], with scales that can be stored.

    `dtype` is the model's. `widest` spans the weights as they first stood. nvfp4's second scale must be 1.
    """
    if scheme.per != "group" or scheme.scale == "e5m3" or scheme.weights == "int8":
        return widest
    if scheme.weights == "uint4":
        high = tiles.amax(1, keepdim=True).clamp_(min=0)
        low = tiles.amin(1, keepdim=True).clamp_(max=0)
        scale = _narrowed((high - low) / 15, dtype)
        return Grid(scale, centred_zero((high + low) / 2, scale))

    largest = tiles.abs().amax(1, keepdim=True)
    if scheme.weights == "int4":
        scale = _narrowed(largest / 7.5, dtype)
    elif scheme.scale == "e8m0":
        # The least power of two that clips nothing, and the next one down.
        spanning = (largest / FLOATS[scheme.weights].largest).clamp_(min=2 * _LEAST_SCALE).log2_().ceil_().exp2_()
        scale = torch.cat([spanning, spanning / 2], 1)
    else:
        scale = fp8_scales(largest / LARGEST_FP4)
    return Grid(scale, torch.zeros_like(scale))


def fp8_scales(spanning: torch.Tensor) -> torch.Tensor:
    """The E4M3 scales worth trying, as [:, candidates, :], given those of [:, 1, :] that would span each group."""
    nearest = spanning.clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.int8).int()
    codes = (nearest + nearest.new_tensor(_STEPS_OF_AN_FP8_SCALE)[:, None]).clamp_(1, _LARGEST_E4M3_CODE)
    return codes.to(torch.int8).view(torch.float8_e4m3fn).float()


def _narrowed(spanning: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scales in `dtype` worth trying for integers, given those that would span each group."""
    scales = spanning * spanning.new_tensor(_SHARES_OF_THE_RANGE)[:, None]
    return scales.clamp_(min=_LEAST_SCALE).to(dtype).float()
