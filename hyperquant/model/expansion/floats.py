"""quant_method "fp8", "mxfp8", "mxfp4" and "modelopt": weights in FP8 or FP4, which their own types tell apart."""

from dataclasses import replace
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import FLOATS, EncodedWeight
from hyperquant.model.expansion.headers import DAMAGED, EXPONENTS, MX_BLOCK, Block, Headers, Layout, unreadable
from hyperquant.model.files import CONFIG

_BYTES_IN_A_BLOCK = 16
_FP8_LAYOUTS: dict[str, list[Layout]] = {
    "FP8": ["tensor"],
    "FP8_PER_CHANNEL_PER_TOKEN": ["channel"],
    "FP8_PB_WO": [(128, 128)],
    "MXFP8": [MX_BLOCK],
    "": [],  # Only the KV cache is quantized.
    "NVFP4": [],
    "W4A16_NVFP4": [],
    "MIXED_PRECISION": ["tensor", "channel", (128, 128), MX_BLOCK],
}
"""Each of Model-Optimizer's `quant_algo` that can be read, with the layouts that its FP8 weights may have."""


def read_fp8(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each E4M3 weight, which has a scale for each block or for all of it, and any experts in FP4."""
    block = declared_block(declared, "weight_block_size")
    # As in vLLM, experts that are stored as integers are FP4 unless the config says otherwise.
    expert_dtype = headers.checkpoint.setting("expert_dtype") or declared.get("expert_dtype") or "fp4"
    if expert_dtype not in ("fp4", "fp8"):
        raise unreadable(headers.checkpoint, f"experts in {expert_dtype}")
    has_nvfp4 = declared.get("moe_quant_algo") == "NVFP4"
    if declared.get("moe_quant_algo") and not has_nvfp4:
        raise unreadable(headers.checkpoint, f"experts in {declared['moe_quant_algo']}")

    for name, tensor in headers.tensors.items():
        if len(tensor.shape) not in (2, 3):
            continue
        deepseeks_scale = f"{name.removesuffix('.weight')}.scale"
        if tensor.dtype == "F8_E4M3" and not name.endswith("_scale"):
            # Whatever its name, the scale multiplies.
            headers.add_fp8(name, [f"{name}_scale_inv", f"{name}_scale", deepseeks_scale], [block or "tensor"])
        elif has_nvfp4 and tensor.dtype == "U8" and len(tensor.shape) == 2 and name.endswith((".weight", "_packed")):
            headers.add_nvfp4(name)
        elif tensor.dtype == "I8" and ".experts." in name and expert_dtype == "fp4":
            scales = [deepseeks_scale, f"{name}_scale_inv"]
            headers.add_mxfp4(name, scales, (*EXPONENTS, *FLOATS), "FP4", "mxfp4_weight_only")


def read_mxfp8(headers: Headers, declared: dict[str, Any]) -> None:
    """Does as `read_fp8`, for a config that may leave the size of the groups unsaid."""
    read_fp8(headers, declared | {"weight_block_size": list(MX_BLOCK)})


def read_mxfp4(headers: Headers, _declared: dict[str, Any]) -> None:
    """Adds gpt-oss's experts, which are `_blocks` of 32 FP4 values and the `_scales` of those blocks.

    A tensor of all experts is stored as [experts, out, in], but expands transposed.
    """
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


def read_modelopt(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each FP8, MXFP8 or NVFP4 weight that NVIDIA's Model-Optimizer has exported."""
    settings = declared.get("quantization")
    algorithm = str((settings if isinstance(settings, dict) else declared).get("quant_algo") or "").upper()
    if algorithm not in _FP8_LAYOUTS:
        raise unreadable(headers.checkpoint, f"Model-Optimizer's {algorithm}")

    for name, tensor in headers.tensors.items():
        if name.endswith(".pre_quant_scale"):
            raise unreadable(headers.checkpoint, "Model-Optimizer's factors on the layers' inputs")
        if len(tensor.shape) == 3 and tensor.dtype in ("F8_E4M3", "U8"):
            raise unreadable(headers.checkpoint, "Model-Optimizer's stacks of experts")
        if len(tensor.shape) != 2 or not name.endswith(".weight"):
            continue
        if tensor.dtype == "F8_E4M3" and _FP8_LAYOUTS[algorithm]:
            headers.add_fp8(name, [f"{name}_scale", f"{name}_scale_inv"], _FP8_LAYOUTS[algorithm])
        elif tensor.dtype == "U8":
            headers.add_nvfp4(name)


def declared_block(settings: dict[str, Any], key: str) -> Block | None:
    """The block under this key of a `quantization_config`, if any. Raises RequestError if it is no block."""
    sizes = settings.get(key)
    if sizes is None:
        return None
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        message = f"It is {sizes!r}, and not two sizes such as [128, 128]."
        raise RequestError(Problem(f"{CONFIG}: {key}", message, DAMAGED))
    return sizes[0], sizes[1]
