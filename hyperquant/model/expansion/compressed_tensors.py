"""quant_method "compressed-tensors": FP8 weights, FP4 two to a byte, and INT4 eight to an int32."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight
from hyperquant.model.expansion.compressed_groups import Arguments
from hyperquant.model.expansion.floats import declared_block
from hyperquant.model.expansion.headers import DAMAGED, EXPONENTS, MX_BLOCK, Headers, Layout, block_in, unreadable
from hyperquant.model.files import CONFIG
from hyperquant.model.storage import VALUES_IN_A_WORD

_FORMATS = (
    None, "dense", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip


class _Group(NamedTuple):
    """How one of the config's groups of layers stores its weights."""

    weights: Arguments
    layout: Layout
    has_4_bit_inputs: bool


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers.

    A group's targets name transformers' modules and classes, which headers do not show. So a weight is taken to be
    in the group whose scales have the shape of its own.
    """
    try:
        groups = _groups(headers.checkpoint, declared)
    except (AttributeError, ValidationError) as error:
        message = "It is not laid out as compressed-tensors writes it."
        raise RequestError(Problem(f"{CONFIG}: quantization_config", message, DAMAGED)) from error
    in_fp8, in_fp4, in_int4 = groups["FP8"], groups["FP4"], groups["INT4"]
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
    else:
        scheme = "mxfp4" if all(group.has_4_bit_inputs for group in in_mxfp4) else "mxfp4_weight_only"
        headers.add_mxfp4(codes, [f"{name}_scale"], EXPONENTS, "MXFP4", scheme)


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
    if not scale:
        return
    block = headers.block_under(scale, shape, [group.layout for group in groups])
    if not block:
        return

    matching = [group for group in groups if block_in(group.layout, shape) == block]
    if all(group.weights.symmetric for group in matching):
        zero_point = None
    if zero_point or not any(group.weights.symmetric for group in matching):
        packed_grid = (math.ceil(rows / VALUES_IN_A_WORD), math.ceil(shape[1] / block[1]))
        headers.take_expected(f"{name}_zero_point", ["I32"], packed_grid)
    if group_index or all(group.weights.is_reordered for group in matching):
        headers.take_expected(f"{name}_g_idx", ["I32"], (shape[1],))

    layout = matching[0].layout
    scheme = f"{'u' if zero_point else ''}int4_wo_{block[1] if isinstance(layout, tuple) else f'per_{layout}'}"
    facts = EncodedWeight("int4", shape, codes, scale, block, zero_point, group_index, title="packed INT4")
    headers.add(name, replace(facts, scheme=scheme) if scheme in catalog.schemes() and not group_index else facts)


def _groups(checkpoint: Checkpoint, declared: dict[str, Any]) -> dict[str, list[_Group]]:
    """The config's groups, by the type of their weights. Raises NoReader for anything in it that we cannot read."""
    if declared.get("transform_config"):
        raise unreadable(checkpoint, "compressed-tensors' transforms")
    sparse_format = (declared.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        raise unreadable(checkpoint, f"compressed-tensors' {sparse_format}")

    groups: dict[str, list[_Group]] = {"FP8": [], "FP4": [], "INT4": []}
    for entry in (declared.get("config_groups") or {}).values():
        if not entry.get("weights"):
            continue
        # Stored weights are never dynamic, whatever a config has under that key.
        weights = Arguments.model_validate(entry["weights"] | {"dynamic": False})
        kind = f"{weights.type}{weights.num_bits}".upper().replace("FLOAT", "FP")
        stored_format = entry.get("format") or declared.get("format")
        if kind not in groups or stored_format not in _FORMATS:
            raise unreadable(checkpoint, f"compressed-tensors' {kind} ({stored_format})")
        if kind != "INT4" and not weights.symmetric:
            raise unreadable(checkpoint, f"compressed-tensors' {kind} with zero points")

        strategy, size = entry["weights"].get("strategy"), weights.group_size
        layout: Layout | None = strategy if strategy in ("tensor", "channel") else None
        if strategy in ("group", "tensor_group") and size and size > 0:
            layout = (1, size)
        elif strategy == "block" and kind == "FP8":
            layout = declared_block(entry["weights"], "block_structure")
        if layout is None or (kind == "FP4" and layout not in (MX_BLOCK, (1, 16))):
            method = f"compressed-tensors' {kind} with the strategy {strategy} and group_size {size}"
            raise unreadable(checkpoint, method)
        groups[kind].append(_Group(weights, layout, (entry.get("input_activations") or {}).get("num_bits") == 4))
    return groups
