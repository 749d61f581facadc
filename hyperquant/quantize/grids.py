"""The values that a layer's weights can take: Quark's scales and zero points, or better ones found by search."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.schemes.dequantize import EXPONENT_AND_MANTISSA_BITS, magnitudes

Grid = tuple[torch.Tensor, torch.Tensor]
"""The scale and the zero point of each row's groups."""
Rounding = Callable[[torch.Tensor], torch.Tensor]

_INTEGER_RANGES = {"int8": (-128, 127), "int4": (-8, 7), "uint4": (0, 15)}
_SHARES_OF_THE_RANGE = (0.97, 0.94, 0.91, 0.88, 0.84, 0.8, 0.75)
_EXPONENT_BITS_OF_FP32 = 0x7F800000


def rounding_to(kind: str) -> Rounding:
    """To the format's nearest value. It may overwrite its argument."""
    if kind in _INTEGER_RANGES:
        low, high = _INTEGER_RANGES[kind]
        return lambda values: values.round_().clamp_(low, high)
    if kind == "fp8_e4m3":
        return lambda values: values.clamp_(-448, 448).to(torch.float8_e4m3fn).float()
    exponent_bits, mantissa_bits = EXPONENT_AND_MANTISSA_BITS[kind]
    largest, least_normal = float(magnitudes(kind)[-1]), 2.0 ** (2 - 2 ** (exponent_bits - 1))

    def to_small_float(values: torch.Tensor) -> torch.Tensor:
        power = (values.clamp_(-largest, largest).view(torch.int32) & _EXPONENT_BITS_OF_FP32).view(torch.float32)
        step = power.clamp_(min=least_normal).mul_(2.0**-mantissa_bits)
        return values.div_(step).round_().mul_(step)

    return to_small_float


def choose_grid(linear: Any, scheme: Scheme, importance: torch.Tensor | None) -> Grid:
    """With each column's `importance`, it searches. Quark's quantizer keeps the grid for the export."""
    quantizer = linear.weight_quantizer
    quantizer.observe(linear.weight)
    rows = linear.out_features
    scale, zero = (
        part.expand(rows, 1) if part.numel() == 1 else part.reshape(rows, -1)
        for part in (quantizer.scale, quantizer.zero_point.float())
    )
    zero = zero.expand_as(scale)
    if importance is not None and scheme.per != "tensor":
        groups = linear.weight.float().view(rows, scale.shape[1], -1)
        candidates = [(scale, zero), *_other_grids(scheme, groups, scale, zero)]
        scale, zero = _best(candidates, groups, importance.view(groups.shape[1:]), rounding_to(scheme.weights))
        quantizer.scale = scale.view_as(quantizer.scale)
        if scheme.weights == "uint4":
            quantizer.zero_point = zero.view_as(quantizer.zero_point).to(quantizer.zero_point.dtype)
    return _divisible(scale), zero


def _other_grids(scheme: Scheme, groups: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> Iterator[Grid]:
    """Scales stay in the type that they are stored in."""
    if scheme.scale == "e8m0":
        yield from ((scale * factor, zero) for factor in (0.5, 2))
    elif scheme.weights == "uint4":
        middle = (groups.amax(-1).clamp(min=0) + groups.amin(-1).clamp(max=0)) / 2
        for share in _SHARES_OF_THE_RANGE:
            yield scale * share, (7.5 - middle / _divisible(scale * share)).round().clamp(0, 15)
    elif scheme.weights == "int4":
        yield from ((scale * share, zero) for share in _SHARES_OF_THE_RANGE)


def _best(candidates: list[Grid], groups: torch.Tensor, importance: torch.Tensor, to_grid: Rounding) -> Grid:
    errors = []
    for scale, zero in candidates:
        step, offset = _divisible(scale)[..., None], zero[..., None]
        moved = to_grid(torch.addcdiv(offset, groups, step)).sub_(offset).mul_(step).sub_(groups)
        errors.append(moved.square_().mul_(importance).sum(-1))
    chosen = torch.stack(errors, dim=-1).argmin(-1, keepdim=True)
    scale, zero = (torch.stack(parts, dim=-1).gather(-1, chosen)[..., 0] for parts in zip(*candidates, strict=True))
    return scale, zero


def _divisible(scale: torch.Tensor) -> torch.Tensor:
    """A small float's scale is zero over a group of zeros."""
    return scale.float().clamp(min=torch.finfo(torch.float32).tiny)
