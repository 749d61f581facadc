"""quant_method "gptq", "awq" and "auto-round": 4-bit integers, eight to an int32, with a row for each input."""

import math
from typing import Any

from hyperquant.model.checkpoint import FLOATS, EncodedWeight
from hyperquant.model.expansion.headers import Headers, unreadable
from hyperquant.model.storage import VALUES_IN_A_WORD

# For each of AutoRound's packings, the config of the method whose files it writes.
_AUTO_ROUND = {
    "auto_round:auto_gptq": {"checkpoint_format": "gptq"},
    "auto_round:gptqmodel": {"checkpoint_format": "gptq_v2"},
    "auto_round": {"checkpoint_format": "gptq_v2"},
    "auto_round:auto_awq": {"version": "gemm"},
}


def read_gptq(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers. GPTQ's first format stores each zero point one too low."""
    stored_format = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
    if stored_format not in ("gptq", "gptq_v2"):
        raise unreadable(headers.checkpoint, f"GPTQ's {stored_format}")
    _read(headers, declared, "GPTQ", packing="order", zero_point_offset=int(stored_format == "gptq"))


def read_awq(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers."""
    version = str(declared.get("version") or "gemm").lower()
    if version != "gemm":
        raise unreadable(headers.checkpoint, f"AWQ's {version}")
    _read(headers, declared, "AWQ", packing="reorder", zero_point_offset=0)


def read_auto_round(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers."""
    packing = str(declared.get("packing_format") or "auto_round:auto_gptq")
    has_only_integer_weights = declared.get("data_type", "int") == "int" and declared.get("act_bits") in (None, 16)
    if packing not in _AUTO_ROUND or not has_only_integer_weights or declared.get("rotation_config"):
        raise unreadable(headers.checkpoint, f"AutoRound's {declared.get('data_type')} as {packing}")
    read = read_awq if "version" in _AUTO_ROUND[packing] else read_gptq
    read(headers, declared | _AUTO_ROUND[packing])


def _read(headers: Headers, declared: dict[str, Any], title: str, packing: str, zero_point_offset: int) -> None:
    """A word of AWQ's holds the codes of eight outputs, and one of GPTQ's those of eight inputs."""
    bits, group_size = declared.get("bits"), declared.get("group_size")
    if bits != 4 or not isinstance(group_size, int):
        raise unreadable(headers.checkpoint, f"{title} in {bits} bits and groups of {group_size}")

    packs_inputs = title == "GPTQ"
    for codes, tensor in headers.tensors.items():
        module, _, suffix = codes.rpartition(".")
        if suffix != "qweight" or tensor.dtype != "I32" or len(tensor.shape) != 2:
            continue
        columns, rows = tensor.shape
        if packs_inputs:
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
            packing=packing,
            by_columns=True,
            packs_inputs=packs_inputs,
            zero_point_offset=zero_point_offset,
            title=f"{title}'s INT4",
        )
        headers.add(f"{module}.weight", weight)
