"""The tensors in which compressed-tensors stores a quantized layer, and the scales of a KV cache."""

import math

from hyperquant.config.catalog import Scheme
from hyperquant.model.checkpoint import EncodedWeight, Tensor
from hyperquant.model.expansion.compressed_groups import is_in_words
from hyperquant.model.layer import Layer
from hyperquant.model.storage import SCALE_DTYPES, VALUES_IN_A_WORD, bits, block_of


def stored_tensors(scheme: Scheme, rows: int, columns: int, float_dtype: str) -> dict[str, Tensor]:
    """Returns each tensor of a layer of this shape, apart from its bias, by the last word of its name.

    `float_dtype` is the source's type, which the scales have unless the executor computes them in FP32.
    """
    if has_fp32_scales(scheme):
        float_dtype = "F32"
    groups = math.ceil(columns / (scheme.group_size or columns))
    scale_shape: tuple[int, ...] = (math.ceil(rows / scheme.rows_per_scale), groups)
    if scheme.per == "tensor":
        scale_shape = (1,)
    tensors = {"weight_scale": Tensor(SCALE_DTYPES.get(scheme.scale, float_dtype), scale_shape)}

    if is_in_words(scheme):
        tensors["weight_packed"] = Tensor("I32", (rows, math.ceil(columns * bits(scheme) / 32)))
        tensors["weight_shape"] = Tensor("I64", (2,))
    elif scheme.weights == "fp4":
        tensors["weight_packed"] = Tensor("U8", (rows, columns // 2))
    else:
        tensors["weight"] = Tensor("I8" if scheme.weights == "int8" else "F8_E4M3", (rows, columns))
    if scheme.weights == "uint4":
        tensors["weight_zero_point"] = Tensor("I32", (math.ceil(rows / VALUES_IN_A_WORD), groups))

    if scheme.two_stage:
        tensors["weight_global_scale"] = Tensor("F32", (1,))
    if scheme.static and scheme.two_stage:
        tensors["input_global_scale"] = Tensor("F32", (1,))
    elif scheme.static:
        tensors["input_scale"] = Tensor(float_dtype, (1,))
    return tensors


def encoding(scheme: Scheme, shape: tuple[int, ...], prefix: str = "") -> EncodedWeight:
    """Returns how to decode such a layer, whose tensors' names start with `prefix`."""
    input_scale = "input_global_scale" if scheme.two_stage else "input_scale"
    return EncodedWeight(
        scheme.weights,
        shape,
        codes=prefix + ("weight" if bits(scheme) == 8 and not is_in_words(scheme) else "weight_packed"),
        scale=f"{prefix}weight_scale",
        block=block_of(scheme, shape),
        zero_point=f"{prefix}weight_zero_point" if scheme.weights == "uint4" else None,
        second_scale=f"{prefix}weight_global_scale" if scheme.two_stage else None,
        second_scale_divides=scheme.two_stage,
        input_scale=prefix + input_scale if scheme.static else None,
    )


def has_fp32_scales(scheme: Scheme) -> bool:
    """Returns whether the executor computes this scheme's weight scales in FP32, whatever the source's type is."""
    return scheme.per == "block" or (scheme.weights, scheme.per) == ("int8", "tensor")


def cache_scale_names(layer: Layer) -> tuple[str, str]:
    """Returns the names of the scales for keys and for values. They belong to the attention that holds this layer."""
    return f"{layer.parent}.k_scale", f"{layer.parent}.v_scale"
