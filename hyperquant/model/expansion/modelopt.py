"""quant_method "modelopt": the FP8, MXFP8 and NVFP4 weights that NVIDIA's Model-Optimizer exports."""

from typing import Any

from hyperquant.model.expansion.headers import MX_BLOCK, Headers, Layout, unreadable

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
"""Each `quant_algo` that can be read, with the layouts that its FP8 weights may have."""


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each FP8 or NVFP4 weight to the headers."""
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
