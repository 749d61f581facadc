"""Computes the weights of a quantized source from its codes and scales. model/expansion/ says which those are."""

import math
from collections.abc import Callable, Mapping

import torch

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import EncodedWeight
from hyperquant.model.expansion.headers import DAMAGED
from hyperquant.runtime.devices import row_chunks
from hyperquant.schemes.dequantize import decode_scale, fp4_values, fp8_values


def expand(weight: EncodedWeight, stored: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The weight's values, on the device of the `stored` tensors. Each is computed in FP32 and rounded once."""
    device = stored[weight.codes].device
    result = torch.empty(weight.shape, dtype=dtype, device=device)
    # A single matrix is treated as a stack of one.
    matrices = result.view(-1, *weight.shape[-2:])
    if weight.is_transposed:
        matrices = matrices.transpose(1, 2)
    count, rows, columns = matrices.shape
    block_rows, block_columns = weight.block
    codes = stored[weight.codes].view(count, rows, -1)
    scales = stored[weight.scale].view(count, math.ceil(rows / block_rows), -1)
    zero_points = None
    if weight.zero_point:
        zero_points = _int4_values(stored[weight.zero_point].T).T
    group_of_column = _group_of_column(weight, stored, columns)

    for number in range(count):
        scale = decode_scale(scales[number], "e8m0")
        for part in row_chunks(rows, columns, device):
            values = _DECODERS[weight.element](codes[number, part])
            if zero_points is not None:
                values = _by_group(torch.sub, values, zero_points[part], block_columns, group_of_column)
            scale_of_rows = scale[torch.arange(part.start, part.stop, device=device) // block_rows]
            matrices[number, part] = _by_group(torch.mul, values, scale_of_rows, block_columns, group_of_column)
    return result


def _by_group(
    operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    values: torch.Tensor,
    of_groups: torch.Tensor,
    width: int,
    group_of_column: torch.Tensor | None,
) -> torch.Tensor:
    """Applies `operation` to each value and the number that its row has for its group of `width` columns."""
    if group_of_column is not None:
        return operation(values, of_groups[:, group_of_column])
    return operation(values.unflatten(1, (-1, width)), of_groups.unsqueeze(2)).flatten(1)


def _group_of_column(weight: EncodedWeight, stored: Mapping[str, torch.Tensor], columns: int) -> torch.Tensor | None:
    """Each column's group, or None if the groups are all of one width and lie in order."""
    width = weight.block[1]
    # compressed-tensors fills the index with -1 until a calibration reorders the columns.
    if weight.group_index and not (stored[weight.group_index] == -1).all():
        index = stored[weight.group_index].long()
        if index.min() < 0 or index.max() * width >= columns:
            raise RequestError(Problem(weight.group_index, "It names groups that have no scale.", DAMAGED))
        return index
    if columns % width:
        return torch.arange(columns, device=stored[weight.codes].device) // width
    return None


def _int4_values(words: torch.Tensor) -> torch.Tensor:
    """Each int32 holds eight values, each plus 8, the first in the lowest bits."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1).float().sub_(8)


_DECODERS = {"fp8": fp8_values, "fp4": fp4_values, "int4": _int4_values}
