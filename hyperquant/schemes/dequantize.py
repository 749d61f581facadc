"""The one decoder of stored weights, for sources, verification and evaluation.

It uses none of Quark's code, so that it can check Quark's work. It works on the device that holds the tensors.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import torch

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import EncodedWeight
from hyperquant.model.expansion.headers import DAMAGED

EXPONENT_AND_MANTISSA_BITS = {"fp4": (2, 1), "fp6_e2m3": (2, 3), "fp6_e3m2": (3, 2), "e5m3": (5, 3)}
NIBBLE_OF_POSITION = {"reorder": (0, 4, 1, 5, 2, 6, 3, 7), "order": tuple(range(8)), "offset": tuple(range(8))}
Stored = Mapping[str, torch.Tensor]


def dequantize(weight: EncodedWeight, stored: Stored, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns the values of a matrix, or of a stack of them. Each is computed in FP32 and rounded once."""
    result = torch.empty(weight.shape, dtype=dtype, device=stored[weight.codes].device)
    matrices = [(result, stored)]
    if len(weight.shape) == 3:
        stack = result.transpose(1, 2) if weight.is_transposed else result
        stacked = {name: stored[name].reshape(len(stack), -1) for name in weight.parts}
        stacked[weight.codes] = stored[weight.codes].flatten(2)
        matrices = [(matrix, {name: it[number] for name, it in stacked.items()}) for number, matrix in enumerate(stack)]
    for matrix, tensors in matrices:
        for rows, values in dequantize_rows(replace(weight, shape=tuple(matrix.shape)), tensors):
            matrix[rows] = values
    return result


def dequantize_rows(weight: EncodedWeight, stored: Stored) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yields runs of a matrix's rows, each with its values in FP32, which are then still in a CPU's cache."""
    rows, columns = weight.shape
    height, width = weight.block
    device = stored[weight.codes].device
    scales = _scales(weight, stored)
    zero_points = _zero_points(weight, stored)
    group_of_column = _group_of_column(weight, stored)
    for part in row_chunks(rows, columns, device):
        values = _values(weight, stored[weight.codes], part)
        of_rows = scales if len(scales) == 1 else scales[part]
        if 1 < len(scales) < rows:
            of_rows = scales[torch.arange(part.start, part.stop, device=device) // height]
        # The columns of a group get an axis of their own, or else each column gets its group's numbers.
        groups = values.unflatten(1, (-1, width if group_of_column is None else 1))
        of_columns = slice(None) if group_of_column is None else group_of_column
        if zero_points is not None:
            groups -= (zero_points if len(zero_points) == 1 else zero_points[part])[:, of_columns, None]
        yield part, groups.mul_(of_rows[:, of_columns, None]).flatten(1)


def values_at_once(device: torch.device) -> int:
    """Returns how many values a chain of operations takes at a time: what fits a CPU's cache, or fills a GPU."""
    return 1 << 19 if device.type == "cpu" else 1 << 26


def row_chunks(rows: int, columns: int, device: torch.device) -> list[slice]:
    """Cuts the rows of a matrix into runs of about `values_at_once`."""
    at_once = max(1, values_at_once(device) // columns)
    return [slice(start, min(start + at_once, rows)) for start in range(0, rows, at_once)]


def _values(weight: EncodedWeight, codes: torch.Tensor, rows: slice) -> torch.Tensor:
    """The numbers that the codes of these rows stand for. FP8's are over 256, which `_scales` makes up for."""
    if weight.packs_inputs:
        return _integers(weight, codes[:, rows].T)
    if weight.by_columns and weight.element == "int8":
        return codes[:, rows].T.contiguous().float()
    if weight.by_columns:
        first = rows.start % 8
        integers = _integers(weight, codes[:, rows.start // 8 : math.ceil(rows.stop / 8)])
        return integers.T[first : first + rows.stop - rows.start].contiguous()
    codes = codes[rows]
    if weight.element == "fp8_e4m3":
        return _fp8_over_256(codes)
    if weight.element == "fp4":
        return _fp4_values(codes)
    if weight.element.startswith("fp6"):
        return _look_up(_signed(weight.element, codes.device), _fp6_codes(codes)).flatten(1)
    return _integers(weight, codes)


def _scales(weight: EncodedWeight, stored: Stored) -> torch.Tensor:
    """A column for each group, and a row for each row, each row of blocks, or the whole matrix."""
    scales = decode_scale(stored[weight.scale], weight.scale_type)
    if weight.by_columns:
        scales = scales.T
    scales = scales.reshape(math.ceil(weight.shape[0] / weight.block[0]), -1)
    if weight.second_scale:
        second = stored[weight.second_scale].float().reshape(-1, 1)
        scales = scales * (1 / second if weight.second_scale_divides else second)
    return scales * 256 if weight.element == "fp8_e4m3" else scales


def _zero_points(weight: EncodedWeight, stored: Stored) -> torch.Tensor | None:
    """They are laid out as the scales are. A word of 4-bit integers holds those of eight rows."""
    if weight.zero_point is None:
        return None
    words = stored[weight.zero_point]
    if weight.element == "int8":
        return (
            (words.T if weight.by_columns else words).float().reshape(math.ceil(weight.shape[0] / weight.block[0]), -1)
        )
    if not weight.by_columns:
        words = words.reshape(len(words), -1).T
    zero_points = _integers(weight, words).T
    return (zero_points + weight.zero_point_offset) % 16 if weight.zero_point_offset else zero_points


def _group_of_column(weight: EncodedWeight, stored: Stored) -> torch.Tensor | None:
    """Each column's group, or None if the groups are all of one width and lie in order."""
    columns, width = weight.shape[1], weight.block[1]
    # compressed-tensors fills the index with -1 until a calibration reorders the columns.
    if weight.group_index and not (stored[weight.group_index] == -1).all():
        index = stored[weight.group_index].long()
        if index.min() < 0 or index.max() * width >= columns:
            raise RequestError(Problem(weight.group_index, "It names groups that have no scale.", DAMAGED))
        return index
    if columns % width:
        return torch.arange(columns, device=stored[weight.codes].device) // width
    return None


def decode_scale(scale: torch.Tensor, encoding: str) -> torch.Tensor:
    """Returns stored scales in FP32. Those stored as bytes are E5M3 if `encoding` says "e5m3", and else E8M0."""
    if scale.dtype != torch.uint8:
        return scale.float()
    if encoding == "e5m3":
        return _look_up(_unsigned("e5m3", scale.device), scale)
    return scale.view(torch.float8_e8m0fnu).float()


def _fp4_values(pairs: torch.Tensor) -> torch.Tensor:
    """Returns in FP32 a matrix whose bytes each hold two E2M1 values, the first in the low bits."""
    # Both values of a byte are fetched as one word.
    words = _fp4_pairs(pairs.device).view(torch.int64).T.expand(len(pairs), -1)
    return words.gather(1, pairs.view(torch.uint8).long()).view(torch.float32)


def nibbles(words: torch.Tensor, packing: str) -> torch.Tensor:
    """Returns as bytes the eight integers from 0 to 15 in each word, along the last axis."""
    of_low_half, of_high_half = _bytes_of_halves(packing, words.device)
    spread = _look_up(of_low_half, words & 0xFFFF) | _look_up(of_high_half, (words >> 16) & 0xFFFF)
    return spread.view(torch.uint8)


@cache
def _bytes_of_halves(packing: str, device: torch.device) -> torch.Tensor:
    """For each value of a word's low half, and of its high half, the eight bytes in which its integers lie."""
    half = torch.arange(1 << 16, device=device)
    shifts = 4 * torch.tensor(NIBBLE_OF_POSITION[packing], device=device)
    by_position = (torch.stack([half, half << 16])[..., None] >> shifts) & 15
    return by_position.to(torch.uint8).view(torch.int64)[..., 0]


def in_words(codes: torch.Tensor, packing: str) -> torch.Tensor:
    """Packs each eight integers from 0 to 15 along the last axis into a word, as `nibbles` reads them."""
    by_position = codes.unflatten(-1, (-1, 8)).unbind(-1)
    # Each step keeps the layout that the codes have in memory, so a transposed matrix is moved only once it is packed.
    words = torch.zeros_like(by_position[0], dtype=torch.int32)
    for place, at_position in zip(NIBBLE_OF_POSITION[packing], by_position, strict=True):
        words |= at_position.int() << 4 * place
    return words.contiguous()


def _integers(weight: EncodedWeight, words: torch.Tensor) -> torch.Tensor:
    if weight.element == "int8":
        # compressed-tensors may pack four to a word, each with 128 added.
        return words.view(torch.uint8).float().sub_(128) if words.dtype == torch.int32 else words.float()
    codes = nibbles(words, weight.packing)
    if weight.packing == "offset":
        return codes.float().sub_(8)
    if weight.element == "int4":
        # Extend the sign from the fourth bit.
        return codes.bitwise_xor_(8).float().sub_(8)
    return codes.float()


def _fp6_codes(weight: torch.Tensor) -> torch.Tensor:
    """Each three bytes hold four codes of six bits, the lowest first."""
    triples = weight.int().unflatten(1, (-1, 3))
    words = triples[..., 0] | (triples[..., 1] << 8) | (triples[..., 2] << 16)
    return torch.stack([(words >> shift) & 63 for shift in (0, 6, 12, 18)], dim=-1)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.flatten().int()).view(*codes.shape, *table.shape[1:])


@cache
def _unsigned(kind: str, device: torch.device) -> torch.Tensor:
    """Returns the value of each code, without its sign bit, of a small float such as "fp4"."""
    exponent_bits, mantissa_bits = EXPONENT_AND_MANTISSA_BITS[kind]
    codes = torch.arange(2 ** (exponent_bits + mantissa_bits))
    exponent = codes >> mantissa_bits
    fraction = (codes % 2**mantissa_bits) / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    values: torch.Tensor = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
    return values.to(device)


@cache
def _signed(kind: str, device: torch.device) -> torch.Tensor:
    return torch.cat([_unsigned(kind, device), -_unsigned(kind, device)])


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
