"""A quantized checkpoint's tensors in the shapes that they had before quantization."""

import re
from dataclasses import replace

from hyperquant.formats.quantization_config import CODES, QuantizationConfig
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.storage import bits

_PARAMETERS_OF_QUANTIZATION = re.compile(
    r"[._](scales?|zero_point|qzeros|g_idx|weight_shape|input_rotation)(_2|_inv)?$|\.quant_|absmax$"
)


def unpacked(checkpoint: Checkpoint, declared: QuantizationConfig | None) -> Checkpoint:
    """Returns the checkpoint's headers as if it were not quantized: no scales, and each matrix at its full shape.

    `declared` is None for a format that is none of ours.
    """
    config = checkpoint.config.get("quantization_config")
    if not config:
        return checkpoint

    # GPTQ and AWQ say `bits`, and compressed-tensors `num_bits`.
    of_weights = {**config, "input_activations": None, "layer_quant_config": None}
    stated = re.search(r"'(?:num_)?bits': (\d+)", str(of_weights))
    other_bits = int(stated[1]) if stated else 4
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if _PARAMETERS_OF_QUANTIZATION.search(name):
            continue
        module, _, suffix = name.rpartition(".")
        if len(tensor.shape) == 2 and suffix in (*CODES, "qweight"):
            shape = _unpacked_shape(module, tensor, declared, other_bits)
            tensors[f"{module}.weight"] = Tensor("BF16", shape, tensor.file)
        else:
            tensors[name] = tensor
    return replace(checkpoint, tensors=tensors)


def _unpacked_shape(
    module: str, weight: Tensor, declared: QuantizationConfig | None, other_bits: int
) -> tuple[int, int]:
    rows, columns = weight.shape
    scheme = declared.layer_scheme(module) if declared else None
    if weight.dtype == "U8":
        # Other formats put two 4-bit values in a byte.
        columns = columns * 8 // (bits(scheme) if scheme else 4)
    elif weight.dtype == "I32":
        columns *= 32 // (bits(scheme) if scheme else other_bits)
    is_codes = weight.dtype in ("I32", "I8")
    if is_codes and declared and scheme and declared.encoding(scheme, (rows, columns), ()).by_columns:
        return columns, rows
    return rows, columns
