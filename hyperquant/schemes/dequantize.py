"""Decodes Quark's stored weights. It uses none of Quark's code, so that it can check Quark's work."""

from collections.abc import Mapping
from functools import cache

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.schemes.storage import scale_suffix_in

EXPONENT_AND_MANTISSA_BITS = {"fp4": (2, 1), "fp6_e2m3": (2, 3), "fp6_e3m2": (3, 2), "e5m3": (5, 3)}
NIBBLE_OF_POSITION = {"reorder": (0, 4, 1, 5, 2, 6, 3, 7), "order": tuple(range(8))}


def dequantize(scheme: Scheme, stored: Mapping[str, torch.Tensor], packing: str = "reorder") -> torch.Tensor:
    """Returns a layer's weights in FP32, from its tensors as `storage.stored_tensors` names them.

    They are decoded on the device that holds the tensors, and a GPU is never waited for.
    `packing` is the order of 4-bit integers within a word, which the checkpoint's config declares.
    """
    weight = stored["weight"]
    scale = decode_scale(stored[scale_suffix_in(stored) or "weight_scale"], scheme.scale)
    if scheme.per == "block":
        return _times_block_scales(_fp8_over_256(weight), scale * 256, scheme.rows_per_scale)
    zero_point = stored.get("weight_zero_point")
    if scheme.two_stage:
        scale = scale * stored["weight_scale_2"].float()

    if scheme.weights.endswith("int4"):
        values = _integers(weight, scheme.weights, packing)
        if zero_point is not None:
            zero_point = _integers(zero_point, scheme.weights, packing)
        if scheme.per == "group":
            # Grouped 4-bit integers are stored transposed.
            values = values.T.contiguous()
            scale = scale.T
            if zero_point is not None:
                zero_point = zero_point.T
    elif scheme.weights == "fp4":
        values = fp4_values(weight)
    elif scheme.weights.startswith("fp6"):
        values = _look_up(_signed(scheme.weights, weight.device), _fp6_codes(weight)).flatten(1)
    elif scheme.weights == "fp8_e4m3":
        values = _fp8_over_256(weight)
        scale = scale * 256
    else:
        values = weight.float()

    by_group: torch.Tensor = values.unflatten(1, (-1, scheme.group_size or values.shape[1]))
    shape = (-1, by_group.shape[1], 1)
    if zero_point is not None:
        by_group -= zero_point.reshape(shape)
    return by_group.mul_(scale.reshape(shape)).flatten(1)


def decode_scale(scale: torch.Tensor, encoding: str) -> torch.Tensor:
    """Returns stored scales in FP32. Those stored as bytes are E5M3 if `encoding` says "e5m3", and else E8M0."""
    if scale.dtype != torch.uint8:
        return scale.float()
    if encoding == "e5m3":
        return _look_up(_unsigned("e5m3", scale.device), scale)
    return scale.view(torch.float8_e8m0fnu).float()


def fp4_values(pairs: torch.Tensor) -> torch.Tensor:
    """Returns in FP32 a matrix whose bytes each hold two E2M1 values, the first in the low bits."""
    # Both values of a byte are fetched as one word.
    words = _fp4_pairs(pairs.device).view(torch.int64).T.expand(len(pairs), -1)
    return words.gather(1, pairs.view(torch.uint8).long()).view(torch.float32)


def fp8_values(codes: torch.Tensor) -> torch.Tensor:
    """Returns E4M3 values in FP32."""
    return _fp8_over_256(codes).mul_(256)


@cache
def nibble_shifts(packing: str, device: torch.device) -> torch.Tensor:
    """Returns the first bit of each of a word's eight 4-bit integers."""
    return 4 * torch.tensor(NIBBLE_OF_POSITION[packing], dtype=torch.int32, device=device)


def nibbles(words: torch.Tensor, packing: str) -> torch.Tensor:
    """Returns the eight integers from 0 to 15 in each word, along the last axis."""
    return ((words.unsqueeze(-1) >> nibble_shifts(packing, words.device)) & 15).flatten(-2)


def _integers(words: torch.Tensor, kind: str, packing: str) -> torch.Tensor:
    codes = nibbles(words, packing)
    if kind != "uint4":
        # Extend the sign from the fourth bit.
        codes = (codes ^ 8) - 8
    return codes.float()


def _times_block_scales(values: torch.Tensor, scales: torch.Tensor, size: int) -> torch.Tensor:
    """The blocks are squares of this size, apart from the last of each row and column, which may be short."""
    row_of_blocks = values.split(size)
    for rows, scales_of_blocks in zip(row_of_blocks, scales.reshape(len(row_of_blocks), -1), strict=True):
        rows.mul_(scales_of_blocks.repeat_interleave(size)[: values.shape[1]])
    return values


def _fp6_codes(weight: torch.Tensor) -> torch.Tensor:
    """Each three bytes hold four codes of six bits, the lowest first."""
    triples = weight.int().unflatten(1, (-1, 3))
    words = triples[..., 0] | (triples[..., 1] << 8) | (triples[..., 2] << 16)
    return torch.stack([(words >> shift) & 63 for shift in (0, 6, 12, 18)], dim=-1)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.flatten().int()).view(*codes.shape, *table.shape[1:])


@cache
def magnitudes(kind: str) -> torch.Tensor:
    """Returns the value of each code, without its sign bit, of a small float such as "fp4"."""
    exponent_bits, mantissa_bits = EXPONENT_AND_MANTISSA_BITS[kind]
    codes = torch.arange(2 ** (exponent_bits + mantissa_bits))
    exponent = codes >> mantissa_bits
    fraction = (codes % 2**mantissa_bits) / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    values: torch.Tensor = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
    return values


@cache
def _unsigned(kind: str, device: torch.device) -> torch.Tensor:
    return magnitudes(kind).to(device)


@cache
def _signed(kind: str, device: torch.device) -> torch.Tensor:
    return torch.cat([magnitudes(kind), -magnitudes(kind)]).to(device)


def _fp8_over_256(weight: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch converts FP8 one value at a time. Its bits, moved into an FP16, are right for all but NaN."""
    codes = weight.view(torch.int8)
    if not weight.is_cpu or (codes & 127).amax() == 127:
        return weight.float() / 256
    return codes.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()


@cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The two values that each byte stands for, the low nibble first."""
    byte = torch.arange(256, device=device)
    return _signed("fp4", device)[torch.stack([byte & 15, byte >> 4], dim=1)]
