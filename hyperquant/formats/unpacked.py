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

    other_bits = _bits_in_other_formats(config)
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
    scheme = None
    if declared:
        scheme = declared.layer_scheme(module)
    if weight.dtype == "I32":
        if scheme is None:
            return rows, columns * (32 // other_bits)
        columns *= 32 // bits(scheme)
        if declared and declared.encoding(scheme, (rows, columns), ()).by_columns:
            return columns, rows
    elif weight.dtype == "U8":
        if scheme is None:
            # Other formats put two 4-bit values in a byte.
            return rows, columns * 2
        columns = columns * 8 // bits(scheme)
    return rows, columns


def _bits_in_other_formats(config: dict[str, object]) -> int:
    """GPTQ and AWQ say `bits`, and compressed-tensors `num_bits`."""
    match = re.search(r"'(?:num_)?bits': (\d+)", str({**config, "input_activations": None, "layer_quant_config": None}))
    if match is None:
        return 4
    return int(match[1])
