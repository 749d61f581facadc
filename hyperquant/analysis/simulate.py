"""What rounding would do to a tensor, near enough to rank schemes and much faster than Quark's quantizers."""

from collections.abc import Mapping

import torch

from hyperquant.config import catalog
from hyperquant.model.storage import encoding
from hyperquant.quantize.grids import rounding_to
from hyperquant.schemes import fp8_groups
from hyperquant.schemes.dequantize import dequantize
from hyperquant.schemes.small_floats import FLOATS

_HALF_RANGES = {"int8": 127.5, "int4": 7.5}
_USUAL_BLOCK = 32
_ALL_ROWS = 0


def squared_weight_error(weight: torch.Tensor, name: str, bits: Mapping[str, float]) -> torch.Tensor:
    """Returns each weight's squared rounding error in `name`: one of our schemes, or a type whose `bits` are given."""
    scheme = catalog.schemes().get(name)
    if scheme is None:
        return _squared_error_from_bits(weight, bits[name])
    if scheme.has_fp8_groups:
        codes, scales = fp8_groups.encode(scheme, weight, fp8_groups.weight_scales(scheme, weight))
        stored = {"weight": codes, "weight_scale": scales}
        return dequantize(encoding(scheme, weight.shape, stored), stored).sub_(weight).square_()
    width = _ALL_ROWS if scheme.per == "tensor" else scheme.group_size
    return rounding_error(weight, scheme.weights, width, scheme.scale == "e8m0").square_()


def _squared_error_from_bits(weight: torch.Tensor, bits: float) -> torch.Tensor:
    """For a type that only another program rounds to. Each bit quarters the error, and half a bit goes to scales."""
    width = weight.shape[1]
    if width % _USUAL_BLOCK == 0:
        width = _USUAL_BLOCK
    blocks = weight.view(-1, width)
    share = 0.0
    if bits < 16:
        share = 1.5 * 4.0 ** (0.5 - bits)
    return (share * blocks.square().mean(1, keepdim=True)).expand_as(blocks).reshape_as(weight)


def activation_format(name: str) -> tuple[str, int | None, bool] | None:
    """Returns how the named scheme rounds activations, as `rounding_error`'s last arguments, or None if it does not."""
    scheme = catalog.schemes().get(name)
    if scheme is None or scheme.activations is None:
        return None
    if scheme.activations == "int8" and scheme.static:
        return scheme.activations, _ALL_ROWS, False
    if scheme.activations in ("int8", "fp8_e4m3") and not scheme.has_fp8_groups:
        return scheme.activations, None, False
    return scheme.activations, scheme.group_size, scheme.scale == "e8m0"


def rounding_error(rows: torch.Tensor, kind: str, width: int | None, in_powers: bool) -> torch.Tensor:
    """Returns the error of rounding weights, or tokens with one to a row, to the type `kind`.

    `width` values share a scale: None means a row's, and 0 those of all rows. With `in_powers`, each scale is a power
    of 2.
    """
    groups = rows.reshape(1, -1) if width == _ALL_ROWS else rows.reshape(-1, width or rows.shape[1])
    zero = torch.zeros((), device=rows.device)
    if kind == "uint4":
        low = groups.amin(1, keepdim=True).clamp(max=0)
        high = groups.amax(1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=1e-30)
        zero = (-low / scale).round()
    else:
        largest = _HALF_RANGES.get(kind) or FLOATS[kind].largest
        scale = (groups.abs().amax(1, keepdim=True) / largest).clamp(min=1e-30)
        if in_powers and kind == "fp8_e4m3":
            scale = scale.log2().ceil().exp2()
        elif in_powers:
            # As OCP's rule does, this lets the largest value overshoot a little.
            scale = (scale * 6 / 7).log2().ceil().exp2()
    rounded = rounding_to(kind)(torch.addcdiv(zero, groups, scale)).sub_(zero).mul_(scale)
    return rounded.sub_(groups).view_as(rows)
