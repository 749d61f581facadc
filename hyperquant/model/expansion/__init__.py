"""Presents a quantized source as its expansion: the same model with plain weights, which exists only as headers.

Each way of storing weights has a reader here, which says from which stored tensors each weight is computed.
schemes/dequantize.py computes them as they are read. The rest of the code sees a model that is not quantized.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hyperquant.model.checkpoint import Checkpoint, Storage, Tensor
from hyperquant.model.expansion import compressed_tensors, floats, gptq, quark
from hyperquant.model.expansion.headers import Headers, unreadable

READERS: dict[str, Callable[[Headers, dict[str, Any]], None]] = {
    "fp8": floats.read_fp8,
    "mxfp8": floats.read_mxfp8,
    "mxfp4": floats.read_mxfp4,
    "quark": quark.read,
    **{f"modelopt{kind}": floats.read_modelopt for kind in ("", "_fp4", "_fp8", "_mxfp8", "_mixed")},
    "compressed-tensors": compressed_tensors.read,
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "auto-round": gptq.read_auto_round,
}
"""By the config's `quant_method`. A reader gets the `quantization_config`, and adds each weight to the headers."""

_DECLARATION_KEYS = ("quantization_config", "compression_config")
STORAGE_KEYS = (*_DECLARATION_KEYS, "expert_dtype")
"""The keys of a config that tell how the weights are stored, and so do not hold for the expansion."""


def declaration(checkpoint: Checkpoint) -> Any:
    """What the checkpoint's config says of its quantization, or None."""
    return checkpoint.setting(*_DECLARATION_KEYS) or None


def expanded(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint's expansion if it is quantized, and else the checkpoint itself. No weights are read.

    Raises RequestError if no reader knows its storage, or if a scale is missing or has the wrong shape.
    """
    declared = declaration(checkpoint)
    if declared is None:
        return checkpoint
    if isinstance(declared, dict) and "quant_algo" in declared:
        declared = {"quant_method": "modelopt"} | declared
    if not isinstance(declared, dict) or not declared.get("quant_method"):
        raise unreadable(checkpoint, "a method that its config does not name")
    method = str(declared["quant_method"]).lower()
    if method not in READERS:
        raise unreadable(checkpoint, method)

    headers = Headers(checkpoint)
    READERS[method](headers, declared)
    tensors = headers.plain_tensors()
    dtype = replace(checkpoint, tensors=tensors).dtype
    for name, weight in headers.weights.items():
        tensors[name] = Tensor(dtype, weight.shape, checkpoint.tensors[weight.codes].file)
    storage = Storage(checkpoint.tensors, headers.weights)
    return replace(checkpoint, config=without_storage(checkpoint.config), tensors=tensors, storage=storage)


def without_storage(config: dict[str, Any]) -> dict[str, Any]:
    """A model's config, without the keys that tell how its weights are stored."""
    plain = {key: value for key, value in config.items() if key not in STORAGE_KEYS}
    if plain.get("text_config"):
        plain["text_config"] = without_storage(plain["text_config"])
    return plain
