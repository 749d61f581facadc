"""quant_method "gptq", "awq" and "auto-round": 4-bit integers, eight to an int32, with a row for each input."""

import math
from typing import Any, NamedTuple

from hyperquant.model.checkpoint import FLOATS, EncodedWeight
from hyperquant.model.expansion.headers import Headers, unreadable
from hyperquant.model.storage import VALUES_IN_A_WORD


class _Packing(NamedTuple):
    """What messages call a tool's way of packing, and the fields of `EncodedWeight` that decode it."""

    title: str
    order: str
    packs_inputs: bool
    zero_point_offset: int = 0


_GPTQ = _Packing("GPTQ", "order", packs_inputs=True, zero_point_offset=1)
_GPTQ_V2 = _Packing("GPTQ", "order", packs_inputs=True)
_AWQ = _Packing("AWQ", "reorder", packs_inputs=False)
_AUTO_ROUND = {
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round": _GPTQ_V2,
    "auto_round:auto_awq": _AWQ,
}


def read_gptq(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers. GPTQ's first format stores each zero point one too low."""
    stored_format = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
    if stored_format not in ("gptq", "gptq_v2"):
        raise unreadable(headers.checkpoint, f"GPTQ's {stored_format}")
    _read(headers, declared, _GPTQ if stored_format == "gptq" else _GPTQ_V2)


def read_awq(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers."""
    version = str(declared.get("version") or "gemm").lower()
    if version != "gemm":
        raise unreadable(headers.checkpoint, f"AWQ's {version}")
    _read(headers, declared, _AWQ)


def read_auto_round(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers. AutoRound writes the files of one of the other two."""
    packing = str(declared.get("packing_format") or "auto_round:auto_gptq")
    has_only_integer_weights = declared.get("data_type", "int") == "int" and declared.get("act_bits") in (None, 16)
    if packing not in _AUTO_ROUND or not has_only_integer_weights or declared.get("rotation_config"):
        raise unreadable(headers.checkpoint, f"AutoRound's {declared.get('data_type')} as {packing}")
    _read(headers, declared, _AUTO_ROUND[packing])


def _read(headers: Headers, declared: dict[str, Any], packing: _Packing) -> None:
    bits, group_size = declared.get("bits"), declared.get("group_size")
    if bits != 4 or not isinstance(group_size, int):
        raise unreadable(headers.checkpoint, f"{packing.title} in {bits} bits and groups of {group_size}")

    for codes, tensor in headers.tensors.items():
        module, _, suffix = codes.rpartition(".")
        if suffix != "qweight" or tensor.dtype != "I32" or len(tensor.shape) != 2:
            continue
        columns, rows = tensor.shape
        if packing.packs_inputs:
            columns *= VALUES_IN_A_WORD
        else:
            rows *= VALUES_IN_A_WORD
        width = group_size if group_size > 0 else columns
        groups = math.ceil(columns / width)

        headers.take(codes)
        scale = headers.take_expected(f"{module}.scales", FLOATS, (groups, rows))
        zero_point = headers.take_expected(f"{module}.qzeros", ["I32"], (groups, rows // VALUES_IN_A_WORD))
        group_index = None
        if f"{module}.g_idx" in headers.tensors or declared.get("desc_act"):
            group_index = headers.take_expected(f"{module}.g_idx", ["I32"], (columns,))
        weight = EncodedWeight(
            "uint4",
            (rows, columns),
            codes,
            scale,
            (1, width),
            zero_point,
            group_index,
            packing=packing.order,
            by_columns=True,
            packs_inputs=packing.packs_inputs,
            zero_point_offset=packing.zero_point_offset,
            title=f"{packing.title}'s INT4",
        )
        headers.add(f"{module}.weight", weight)
