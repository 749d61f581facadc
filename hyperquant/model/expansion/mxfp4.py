"""quant_method "mxfp4": gpt-oss's experts, as `_blocks` of 32 FP4 values and the `_scales` of those blocks."""

from dataclasses import replace
from typing import Any

from hyperquant.model.checkpoint import EncodedWeight
from hyperquant.model.expansion.headers import EXPONENTS, MX_BLOCK, Headers

_BYTES_IN_A_BLOCK = 16


def read(headers: Headers, _declared: dict[str, Any]) -> None:
    """Adds each tensor of all experts to the headers. It is stored as [experts, out, in], but expands transposed."""
    for codes, tensor in headers.tensors.items():
        if not codes.endswith("_blocks"):
            continue
        name = codes.removesuffix("_blocks")
        headers.take(codes)
        scale = headers.take_scale(f"{name}_scales")
        if tensor.dtype != "U8" or len(tensor.shape) != 4 or tensor.shape[-1] != _BYTES_IN_A_BLOCK:
            wanted = f"U8 [experts, rows, blocks, {_BYTES_IN_A_BLOCK}]"
            headers.fault(codes, f"It is {tensor.dtype} {list(tensor.shape)}, but MXFP4 is stored as {wanted}.")
            continue
        experts, rows, blocks, _ = tensor.shape
        columns = blocks * MX_BLOCK[1]
        if scale and headers.block_under(scale, (experts, rows, columns), [MX_BLOCK], EXPONENTS):
            shape = (experts, columns, rows)
            facts = EncodedWeight("fp4", shape, codes, scale, MX_BLOCK, is_transposed=True, title="MXFP4")
            headers.add(name, replace(facts, scheme="mxfp4_weight_only"))
