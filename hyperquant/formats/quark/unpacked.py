"""A quantized checkpoint's tensors in the shapes that they had before quantization."""

import re
from dataclasses import replace

from hyperquant.formats.quark.declaration import Declaration, scheme_of
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.schemes.storage import bits

_PARAMETERS_OF_QUANTIZATION = re.compile(
    r"[._](scales?|zero_point|qzeros|g_idx|weight_shape)(_2|_inv)?$|\.quant_|absmax$"
)


def unpacked(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config.get("quantization_config")
    if not config:
        return checkpoint
    declared = Declaration(config) if config.get("quant_method") == "quark" else None
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        module, _, suffix = name.rpartition(".")
        if _PARAMETERS_OF_QUANTIZATION.search(name):
            continue
        if len(tensor.shape) == 2 and suffix in ("weight", "qweight", "weight_packed"):
            rows, columns = tensor.shape
            scheme = scheme_of(declared.layer_config(module)) if declared else None
            if tensor.dtype == "I32":
                columns *= 32 // (bits(scheme) if scheme else _bits_in_other_formats(config))
                rows, columns = (columns, rows) if scheme and scheme.per == "group" else (rows, columns)
            elif tensor.dtype == "U8":
                columns = columns * 8 // (bits(scheme) if scheme else 4)
            tensors[f"{module}.weight"] = Tensor("BF16", (rows, columns), tensor.file)
        else:
            tensors[name] = tensor
    return replace(checkpoint, tensors=tensors)


def _bits_in_other_formats(config: dict[str, object]) -> int:
    """GPTQ and AWQ say `bits`, and compressed-tensors `num_bits`."""
    match = re.search(r"'(?:num_)?bits': (\d+)", str({**config, "input_activations": None}))
    return int(match[1]) if match else 4
