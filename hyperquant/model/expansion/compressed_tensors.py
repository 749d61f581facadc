"""quant_method "compressed-tensors": FP8 weights, FP4 two to a byte, and INT4 eight to an int32."""

import math
from dataclasses import dataclass, replace
from typing import Any

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight
from hyperquant.model.expansion.fp8 import declared_block
from hyperquant.model.expansion.headers import (
    DAMAGED,
    EXPONENTS,
    MX_BLOCK,
    Headers,
    Layout,
    block_in,
    unreadable,
)
from hyperquant.model.files import CONFIG
from hyperquant.model.storage import VALUES_IN_A_WORD

_FORMATS = (
    None, "dense", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip


@dataclass(frozen=True)
class _Group:
    """How one of the config's groups of layers stores its weights."""

    kind: str
    """FP8, FP4 or INT4."""
    layout: Layout
    has_zero_points: bool
    has_group_index: bool
    has_4_bit_inputs: bool


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers.

    A group's targets name transformers' modules and classes, which headers do not show. So a weight is taken to be
    in the group whose scales have the shape of its own.
    """
    groups = _groups(headers.checkpoint, declared)
    in_fp8, in_fp4, in_int4 = ([group for group in groups if group.kind == kind] for kind in ("FP8", "FP4", "INT4"))
    for name, tensor in headers.tensors.items():
        is_packed = len(tensor.shape) == 2 and name.endswith(".weight_packed")
        if in_fp8 and tensor.dtype == "F8_E4M3" and len(tensor.shape) in (2, 3) and not name.endswith("_scale"):
            # Early releases stored the zero points of symmetric weights, which are all zero.
            headers.take(f"{name}_zero_point")
            headers.add_fp8(name, [f"{name}_scale"], [group.layout for group in in_fp8])
        elif in_fp4 and is_packed and tensor.dtype == "U8":
            _read_fp4(headers, name, in_fp4)
        elif in_int4 and is_packed and tensor.dtype == "I32":
            _read_int4(headers, name, in_int4)


def _read_fp4(headers: Headers, codes: str, groups: list[_Group]) -> None:
    name = codes.removesuffix("_packed")
    in_mxfp4 = [group for group in groups if group.layout == MX_BLOCK]
    if not in_mxfp4 or f"{name}_global_scale" in headers.tensors:
        headers.add_nvfp4(codes)
        return

    rows, pairs = headers.tensors[codes].shape
    shape = (rows, 2 * pairs)
    headers.take(codes)
    scale = headers.take_scale(f"{name}_scale")
    if scale and headers.block_under(scale, shape, [MX_BLOCK], EXPONENTS):
        scheme = "mxfp4" if all(group.has_4_bit_inputs for group in in_mxfp4) else "mxfp4_weight_only"
        headers.add(name, EncodedWeight("fp4", shape, codes, scale, MX_BLOCK, title="MXFP4", scheme=scheme))


def _read_int4(headers: Headers, codes: str, groups: list[_Group]) -> None:
    name = codes.removesuffix("_packed")
    rows, words = headers.tensors[codes].shape
    shape = (rows, words * VALUES_IN_A_WORD)
    headers.take(codes)
    # Only its values tell the shape, and a plan reads none. The config's sizes are checked against ours later.
    headers.take(f"{name}_shape")
    zero_point = headers.take(f"{name}_zero_point")
    group_index = headers.take(f"{name}_g_idx")
    scale = headers.take_scale(f"{name}_scale")
    if scale is None:
        return
    block = headers.block_under(scale, shape, [block_in(group.layout, shape) for group in groups])
    if block is None:
        return

    matching = [group for group in groups if block_in(group.layout, shape) == block]
    if not any(group.has_zero_points for group in matching):
        zero_point = None
    if zero_point or all(group.has_zero_points for group in matching):
        packed_grid = (math.ceil(rows / VALUES_IN_A_WORD), math.ceil(shape[1] / block[1]))
        headers.take_expected(f"{name}_zero_point", ["I32"], packed_grid)
    if group_index or all(group.has_group_index for group in matching):
        headers.take_expected(f"{name}_g_idx", ["I32"], (shape[1],))

    layout = matching[0].layout
    scheme = f"{'u' if zero_point else ''}int4_wo_{block[1] if isinstance(layout, tuple) else f'per_{layout}'}"
    facts = EncodedWeight("int4", shape, codes, scale, block, zero_point, group_index, title="packed INT4")
    headers.add(name, replace(facts, scheme=scheme) if scheme in catalog.schemes() and not group_index else facts)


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
                groups.append(_group(checkpoint, entry, entry.get("format") or declared.get("format")))
        return groups
    except AttributeError as error:  # Some value is no JSON object.
        message = "It is not laid out as compressed-tensors writes it."
        raise RequestError(Problem(f"{CONFIG}: quantization_config", message, DAMAGED)) from error


def _group(checkpoint: Checkpoint, entry: dict[str, Any], stored_format: str | None) -> _Group:
    weights = entry["weights"]
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}".upper().replace("FLOAT", "FP")
    if kind not in ("FP8", "FP4", "INT4") or stored_format not in _FORMATS:
        raise unreadable(checkpoint, f"compressed-tensors' {kind} ({stored_format})")
    has_zero_points = weights.get("symmetric") is False
    if kind != "INT4" and has_zero_points:
        raise unreadable(checkpoint, f"compressed-tensors' {kind} with zero points")

    strategy = weights.get("strategy")
    size = weights.get("group_size")
    layout: Layout | None = strategy if strategy in ("tensor", "channel") else None
    if strategy in ("group", "tensor_group") and isinstance(size, int) and size > 0:
        layout = (1, size)
    elif strategy == "block" and kind == "FP8":
        layout = declared_block(weights, "block_structure")
    if layout is None or (kind == "FP4" and layout not in (MX_BLOCK, (1, 16))):
        raise unreadable(checkpoint, f"compressed-tensors' {kind} with the strategy {strategy} and group_size {size}")

    has_group_index = weights.get("actorder") in (True, "group", "dynamic")
    has_4_bit_inputs = (entry.get("input_activations") or {}).get("num_bits") == 4
    return _Group(kind, layout, has_zero_points, has_group_index, has_4_bit_inputs)
