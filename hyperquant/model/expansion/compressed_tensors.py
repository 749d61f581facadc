"""quant_method "compressed-tensors": FP8 weights, and INT4 weights that are packed eight to an int32."""

import math
from dataclasses import dataclass
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight
from hyperquant.model.expansion.fp8 import declared_block
from hyperquant.model.expansion.headers import DAMAGED, Block, Headers, unreadable
from hyperquant.model.files import CONFIG

_FORMATS = (None, "dense", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_FP8_TITLES = {"tensor": "per-tensor FP8", "channel": "per-channel FP8", "group": "group FP8", "block": "block FP8"}
_VALUES_IN_A_WORD = 8


@dataclass(frozen=True)
class _Group:
    """How one of the config's groups of layers stores its weights."""

    is_fp8: bool
    strategy: str
    block: Block | None
    """For the strategies "group" and "block". Those of the others depend on the matrix."""
    has_zero_points: bool
    has_group_index: bool

    def block_in(self, shape: tuple[int, ...]) -> Block:
        if self.block:
            return self.block
        if self.strategy == "channel":
            return 1, shape[-1]
        return shape[-2], shape[-1]


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each FP8 or packed INT4 weight to the headers.

    A group's targets name transformers' modules and classes, which headers do not show. So a weight is taken to be
    in the group whose scales have the shape of its own.
    """
    groups = _groups(headers.checkpoint, declared)
    in_fp8 = [group for group in groups if group.is_fp8]
    in_int4 = [group for group in groups if not group.is_fp8]
    for name, tensor in headers.tensors.items():
        if in_fp8 and tensor.dtype == "F8_E4M3" and len(tensor.shape) in (2, 3):
            _read_fp8(headers, name, in_fp8)
        elif in_int4 and tensor.dtype == "I32" and len(tensor.shape) == 2 and name.endswith(".weight_packed"):
            _read_int4(headers, name, in_int4)


def _read_fp8(headers: Headers, name: str, groups: list[_Group]) -> None:
    shape = headers.tensors[name].shape
    headers.take(name)
    # Early releases stored the zero points of symmetric weights, which are all zero.
    headers.take(f"{name}_zero_point")
    scale = headers.take_scale(f"{name}_scale")
    if scale is None:
        return
    matching = _groups_with(headers, scale, shape, groups)
    if matching:
        block, title = matching[0].block_in(shape), _FP8_TITLES[matching[0].strategy]
        headers.add(name, EncodedWeight("fp8_e4m3", shape, name, scale, block, title=title))


def _read_int4(headers: Headers, codes: str, groups: list[_Group]) -> None:
    name = codes.removesuffix("_packed")
    rows, words = headers.tensors[codes].shape
    shape = (rows, words * _VALUES_IN_A_WORD)
    headers.take(codes)
    # Only its values tell the shape, and a plan reads none. The config's sizes are checked against ours later.
    headers.take(f"{name}_shape")
    zero_point = headers.take(f"{name}_zero_point")
    group_index = headers.take(f"{name}_g_idx")
    scale = headers.take_scale(f"{name}_scale")
    if scale is None:
        return
    matching = _groups_with(headers, scale, shape, groups)
    if not matching:
        return
    block = matching[0].block_in(shape)

    if not any(group.has_zero_points for group in matching):
        zero_point = None
    if zero_point or all(group.has_zero_points for group in matching):
        packed_grid = (math.ceil(rows / _VALUES_IN_A_WORD), math.ceil(shape[1] / block[1]))
        _require_integers(headers, f"{name}_zero_point", packed_grid)
    if group_index or all(group.has_group_index for group in matching):
        _require_integers(headers, f"{name}_g_idx", (shape[1],))
    headers.add(name, EncodedWeight("int4", shape, codes, scale, block, zero_point, group_index, title="packed INT4"))


def _groups_with(headers: Headers, scale: str, shape: tuple[int, ...], groups: list[_Group]) -> list[_Group]:
    """The groups in which a weight of this shape has such a scale. If there is none, that is a fault."""
    block = headers.block_under(scale, shape, [group.block_in(shape) for group in groups])
    return [group for group in groups if group.block_in(shape) == block]


def _require_integers(headers: Headers, name: str, shape: tuple[int, ...]) -> None:
    found = headers.tensors.get(name)
    if found is None:
        headers.fault(name, f"{CONFIG} calls for this tensor, but it is missing.")
    elif (found.dtype, found.shape) != ("I32", shape):
        headers.misshapen(name, ["I32"], shape)


def _groups(checkpoint: Checkpoint, declared: dict[str, Any]) -> list[_Group]:
    """The config's groups that quantize weights. Raises RequestError for anything in it that we cannot read."""
    try:
        if declared.get("transform_config"):
            raise unreadable(checkpoint, "compressed-tensors' transforms")
        sparse_format = (declared.get("sparsity_config") or {}).get("format", "dense")
        if sparse_format != "dense":
            raise unreadable(checkpoint, f"compressed-tensors' {sparse_format}")
        groups = []
        for entry in (declared.get("config_groups") or {}).values():
            if entry.get("weights"):
                groups.append(_group(checkpoint, entry["weights"], entry.get("format") or declared.get("format")))
        return groups
    except AttributeError as error:  # Some value is no JSON object.
        message = "It is not laid out as compressed-tensors writes it."
        raise RequestError(Problem(f"{CONFIG}: quantization_config", message, DAMAGED)) from error


def _group(checkpoint: Checkpoint, weights: dict[str, Any], stored_format: str | None) -> _Group:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}".upper().replace("FLOAT", "FP")
    if kind not in ("FP8", "INT4") or stored_format not in _FORMATS:
        raise unreadable(checkpoint, f"compressed-tensors' {kind} ({stored_format})")
    has_zero_points = weights.get("symmetric") is False
    if kind == "FP8" and has_zero_points:
        raise unreadable(checkpoint, "compressed-tensors' FP8 with zero points")

    strategy = weights.get("strategy")
    size = weights.get("group_size")
    block = None
    if strategy == "group" and isinstance(size, int) and size > 0:
        block = (1, size)
    elif strategy == "block" and kind == "FP8":
        block = declared_block(weights, "block_structure")
    if block is None and strategy not in ("tensor", "channel"):
        raise unreadable(checkpoint, f"compressed-tensors' {kind} with the strategy {strategy} and group_size {size}")
    has_group_index = weights.get("actorder") in (True, "group", "dynamic")
    return _Group(kind == "FP8", str(strategy), block, has_zero_points, has_group_index)
