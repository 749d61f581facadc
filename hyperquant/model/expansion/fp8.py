"""quant_method "fp8" and "mxfp8": E4M3 weights with a scale for each block or tensor, and experts in FP4."""

from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import FLOATS, EncodedWeight
from hyperquant.model.expansion.headers import DAMAGED, EXPONENTS, MX_BLOCK, Block, Headers, unreadable
from hyperquant.model.files import CONFIG


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each FP8 or FP4 weight to the headers."""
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
        if tensor.dtype == "F8_E4M3":
            # Whatever its name, the scale multiplies.
            if not name.endswith("_scale"):
                scales = [f"{name}_scale_inv", f"{name}_scale", _deepseek_scale(name)]
                headers.add_fp8(name, scales, [block or "tensor"])
        elif has_nvfp4 and tensor.dtype == "U8" and len(tensor.shape) == 2 and name.endswith((".weight", "_packed")):
            headers.add_nvfp4(name)
        elif tensor.dtype == "I8" and ".experts." in name and expert_dtype == "fp4":
            _read_fp4(headers, name)


def read_mxfp8(headers: Headers, declared: dict[str, Any]) -> None:
    """Does as `read`, for a config that may leave the size of the groups unsaid."""
    read(headers, declared | {"weight_block_size": list(MX_BLOCK)})


def declared_block(settings: dict[str, Any], key: str) -> Block | None:
    """The block under this key of a `quantization_config`, if any. Raises RequestError if it is no block."""
    sizes = settings.get(key)
    if sizes is None:
        return None
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        message = f"It is {sizes!r}, and not two sizes such as [128, 128]."
        raise RequestError(Problem(f"{CONFIG}: {key}", message, DAMAGED))
    return sizes[0], sizes[1]


def _read_fp4(headers: Headers, name: str) -> None:
    *rows, pairs = headers.tensors[name].shape
    shape = (*rows, 2 * pairs)
    headers.take(name)
    scale = headers.take_scale(_deepseek_scale(name), f"{name}_scale_inv")
    if scale and headers.block_under(scale, shape, [MX_BLOCK], (*EXPONENTS, *FLOATS)):
        scheme = "mxfp4_weight_only" if headers.tensors[scale].dtype in EXPONENTS else None
        headers.add(name, EncodedWeight("fp4", shape, name, scale, MX_BLOCK, title="FP4", scheme=scheme))


def _deepseek_scale(weight: str) -> str:
    return f"{weight.removesuffix('.weight')}.scale"
