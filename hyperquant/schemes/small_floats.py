"""Rounds values to FP8, FP6 and FP4 without leaving their own dtype, on any device.

The values are those of Quark's quantizers, which take several times as long on a CPU.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad


class SmallFloat(NamedTuple):
    """The numbers that a type can hold. `dequantize` derives them for itself, so that it can check these."""

    bits: int
    mantissa_bits: int
    least_normal: float
    largest: float


FLOATS = {
    "fp8_e4m3": SmallFloat(8, 3, 2.0**-6, 448),
    "fp6_e2m3": SmallFloat(6, 3, 1, 7.5),
    "fp6_e3m2": SmallFloat(6, 2, 2.0**-2, 28),
    "fp4": SmallFloat(4, 1, 1, 6),
}
LARGEST_FP8 = FLOATS["fp8_e4m3"].largest
LARGEST_FP4 = FLOATS["fp4"].largest
# For each dtype: the integer of its size, and the bits of its exponent.
_EXPONENTS = {
    torch.float32: (torch.int32, 0x7F800000),
    torch.bfloat16: (torch.int16, 0x7F80),
    torch.float16: (torch.int16, 0x7C00),
}
_SCALE_OF_ZEROS = torch.finfo(torch.float32).eps
_BF16_MANTISSA_BITS = 7
_SMALL_GROUP = 32
_LEAST_E8M0 = 2.0**-127


def round_to_fp8(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Returns the values rounded to FP8 with this scale."""
    return _round_in_place(values / scale, "fp8_e4m3").mul_(scale).to(values.dtype)


def round_tokens_to_fp8(values: torch.Tensor) -> torch.Tensor:
    """Returns the values rounded to FP8, with a scale for each token."""
    scales = largest_along_rows(values) / LARGEST_FP8
    return round_to_fp8(values, scales.masked_fill_(scales == 0, _SCALE_OF_ZEROS))


def round_to_mx(values: torch.Tensor, kind: str, group_size: int) -> torch.Tensor:
    """Returns the values rounded to "fp4" or a kind of FP6, with a power of two as each group's scale."""
    groups = in_groups(values, group_size)
    # BF16 has FP32's range, so it is divided by a power of two without any error.
    if groups.dtype == torch.float16:
        groups = groups.float()
    element = FLOATS[kind]
    # The scale doubles where the group's largest value would round up to the next power of two.
    half_a_step = 1 << (22 - element.mantissa_bits)
    rounded_up = (largest_along_rows(groups).float().view(torch.int32) + half_a_step).view(torch.float32)
    largest_power = 1 << (int(element.largest).bit_length() - 1)
    scales = (power_below(rounded_up) / largest_power).clamp_(min=_LEAST_E8M0).to(groups.dtype)
    return ungrouped(values, _round_in_place(groups / scales, kind).mul_(scales))


def round_to_nvfp4(values: torch.Tensor, second_scale: torch.Tensor, group_size: int) -> torch.Tensor:
    """Returns the values rounded to FP4. Each group's scale is itself rounded to FP8, with `second_scale`."""
    groups = in_groups(values, group_size)
    scales = largest_along_rows(groups).float() / LARGEST_FP4
    scales = round_to_fp8(scales.masked_fill_(scales == 0, _SCALE_OF_ZEROS), second_scale)
    quotients = groups / scales.masked_fill(scales == 0, _SCALE_OF_ZEROS)
    return ungrouped(values, _round_in_place(quotients, "fp4").mul_(scales))


def codes_of(values: torch.Tensor, kind: str) -> torch.Tensor:
    """Returns in int16 the code of the nearest number of this kind for each BF16 value. The values are overwritten.

    As in `_round_in_place`, a far larger number is added. Its own last bits are the code of the value's power of two,
    so those of the sum are the value's code. A CPU's own conversion goes one value at a time.
    """
    element = FLOATS[kind]
    largest, least_normal = torch.tensor([element.largest, element.least_normal]).bfloat16().view(torch.int16).tolist()
    least_exponent = least_normal >> _BF16_MANTISSA_BITS
    codes_in_a_power = 1 << element.mantissa_bits
    spare_bits = _BF16_MANTISSA_BITS - element.mantissa_bits

    bits = values.view(torch.int16)
    signs = bits >> 15
    bits.bitwise_and_(0x7FFF).clamp_(max=largest)
    addends = (bits >> _BF16_MANTISSA_BITS).clamp_(min=least_exponent)
    addends.mul_((1 << _BF16_MANTISSA_BITS) + codes_in_a_power)
    addends.add_((spare_bits << _BF16_MANTISSA_BITS) - least_exponent * codes_in_a_power)
    values.add_(addends.view(torch.bfloat16))
    codes = bits.bitwise_and_(0x7F)
    # Quark keeps the sign of a zero only in FP8.
    if kind != "fp8_e4m3":
        signs.mul_(codes).clamp_(min=-1)
    return codes.sub_(signs, alpha=1 << (element.bits - 1))


def _round_in_place(values: torch.Tensor, kind: str) -> torch.Tensor:
    """Adding a far larger number pushes the unwanted bits out, to the nearest even value. It is then taken away."""
    element = FLOATS[kind]
    values.clamp_(-element.largest, element.largest)
    powers = power_below(values).clamp_(min=element.least_normal)
    factor = 1.5 / torch.finfo(values.dtype).eps / 2**element.mantissa_bits
    return values.add_(powers, alpha=factor).sub_(powers, alpha=factor)


def power_below(values: torch.Tensor) -> torch.Tensor:
    """Returns the greatest power of two that each magnitude reaches."""
    integer, exponent = _EXPONENTS[values.dtype]
    return (values.view(integer) & exponent).view(values.dtype)


def largest_along_rows(values: torch.Tensor) -> torch.Tensor:
    """Returns the greatest magnitude along the last axis. Their bits are ordered as they are, and compare faster."""
    integer, _ = _EXPONENTS[values.dtype]
    magnitudes = values.view(integer) & torch.iinfo(integer).max
    # On a CPU, torch goes through a small group of 16-bit integers several times slower than one of 32 bits.
    if values.shape[-1] <= _SMALL_GROUP:
        magnitudes = magnitudes.int()
    return magnitudes.amax(-1, keepdim=True).to(integer).view(values.dtype)


def in_groups(values: torch.Tensor, size: int | None) -> torch.Tensor:
    """Splits the last axis into groups. Zeros fill a short last one."""
    assert size is not None
    missing = -values.shape[-1] % size
    if missing:
        values = pad(values, (0, missing))
    groups: torch.Tensor = values.unflatten(-1, (-1, size))
    return groups


def ungrouped(values: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Returns the groups in the shape and the type of the `values` from which they were made."""
    return groups.flatten(-2)[..., : values.shape[-1]].to(values.dtype)
