"""The tensors in which Quark stores a quantized layer."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Scheme
from hyperquant.model.checkpoint import FLOATS, EncodedWeight, Tensor, bits_of
from hyperquant.model.layer import Layer

WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
"""The two ends that the name of a layer's weight scales can have."""

INPUT_ROTATION = "input_rotation"
"""The end of the name of the matrix by which an engine rotates a layer's input."""

VALUES_IN_A_WORD = 8
"""How many 4-bit integers are packed into an int32."""

SCALE_DTYPES = {"e8m0": "U8", "e5m3": "U8", "e4m3": "F8_E4M3"}


def stored_tensors(
    scheme: Scheme, rows: int, columns: int, float_dtype: str, scale_name: str = "weight_scale"
) -> dict[str, Tensor]:
    """Returns each tensor of a layer of this shape, apart from its bias, by the last word of its name.

    `float_dtype` is the type of the scales, wherever the scheme leaves that open. Only FP8 in groups or blocks
    has a choice of `scale_name`.
    """
    if scheme.has_fp8_groups:
        assert scheme.group_size is not None
        # The last block of a row or a column may be short.
        blocks = (math.ceil(rows / scheme.rows_per_scale), math.ceil(columns / scheme.group_size))
        scales = Tensor(SCALE_DTYPES.get(scheme.scale, "F32"), blocks)
        return {"weight": Tensor("F8_E4M3", (rows, columns)), scale_name: scales}

    if scheme.two_stage or (scheme.weights, scheme.per) == ("int8", "tensor"):
        float_dtype = "F32"
    groups = columns // (scheme.group_size or columns)
    scale_shape = {"tensor": (), "channel": (rows,), "group": (rows, groups)}[scheme.per]
    scale = Tensor(SCALE_DTYPES.get(scheme.scale, float_dtype), scale_shape)

    if scheme.weights == "fp8_e4m3":
        tensors = {"weight": Tensor("F8_E4M3", (rows, columns)), "weight_scale": scale}
    elif scheme.weights == "int8":
        order = -1 if scheme.has_integer_groups else 1
        tensors = {
            "weight": Tensor("I8", (rows, columns)[::order]),
            "weight_scale": Tensor(scale.dtype, scale_shape[::order]),
            "weight_zero_point": Tensor("I8", scale_shape[::order]),
        }
    elif scheme.weights.startswith("fp"):
        tensors = {"weight": Tensor("U8", (rows, columns * bits(scheme) // 8)), "weight_scale": scale}
        if scheme.two_stage:
            tensors["weight_scale_2"] = Tensor("F32", ())
    elif scheme.per == "group":
        # Grouped 4-bit integers are stored transposed, eight to a word.
        tensors = {
            "weight": Tensor("I32", (columns, rows // 8)),
            "weight_scale": Tensor(float_dtype, (groups, rows)),
            "weight_zero_point": Tensor("I32", (groups, rows // 8)),
        }
    elif scheme.two_stage:
        tensors = {
            "weight": Tensor("I32", (rows, columns // 8)),
            "weight_scale": Tensor("F32", ()),
            "weight_scale_2": scale,
            "weight_zero_point_2": Tensor("I32", (rows // 8,)),
        }
    else:
        tensors = {
            "weight": Tensor("I32", (rows, columns // 8)),
            "weight_scale": scale,
            "weight_zero_point": Tensor("I32", (rows // 8,)),
        }

    if scheme.static:
        tensors[_input_scale_suffix(scheme)] = Tensor(float_dtype, ())
        if scheme.activations == "int8":
            tensors["input_zero_point"] = Tensor("I8", ())
    return tensors


def needed_bytes(scheme: Scheme, rows: int, columns: int, float_dtype: str) -> int:
    """Returns the bytes that an engine holds for such a layer, which leave out zero points that are all zero."""
    tensors = stored_tensors(scheme, rows, columns, float_dtype)
    return sum(tensor.bytes for suffix, tensor in tensors.items() if not is_optional(scheme, suffix))


def encoding(
    scheme: Scheme, shape: tuple[int, ...], present: Container[str], packing: str = "reorder", prefix: str = ""
) -> EncodedWeight:
    """Returns how to decode such a layer, given the config's order of nibbles.

    The names of its tensors start with `prefix`, and are among those `present`.
    """
    zero_point, input_scale = f"{prefix}weight_zero_point", prefix + _input_scale_suffix(scheme)
    return EncodedWeight(
        scheme.weights,
        shape,
        codes=f"{prefix}weight",
        scale=prefix + (scale_suffix_in(present, prefix) or "weight_scale"),
        # In int4_fp8 it is the second scale that each row has.
        block=(shape[0], shape[1]) if scheme.two_stage and scheme.per == "channel" else block_of(scheme, shape),
        zero_point=zero_point if zero_point in present else None,
        second_scale=f"{prefix}weight_scale_2" if scheme.two_stage else None,
        scale_type=scheme.scale,
        packing=packing,
        by_columns=scheme.has_integer_groups,
        input_scale=input_scale if scheme.static and input_scale in present else None,
    )


def _input_scale_suffix(scheme: Scheme) -> str:
    return "input_scale_2" if scheme.two_stage else "input_scale"


def shape_of(scheme: Scheme, codes: Tensor) -> tuple[int, int]:
    """Returns the rows and columns of the matrix that these codes hold."""
    rows, words = codes.shape
    values = words * bits_of(codes.dtype) // bits(scheme)
    return (values, rows) if scheme.has_integer_groups else (rows, values)


def agree(found: Tensor, expected: Tensor) -> bool:
    """Returns whether a stored tensor is as expected. Tools differ in the type of floats."""
    types = {found.dtype, expected.dtype}
    same_kind = len(types) == 1 or types <= set(FLOATS) or types == {"U8", "F8_E8M0"}
    return same_kind and shapes_agree(found.shape, expected.shape)


def shapes_agree(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Returns whether two shapes are the same but for axes of size 1, which only some tools keep."""
    return [size for size in found if size != 1] == [size for size in expected if size != 1]


def can_take_codes(scheme: Scheme, released: Scheme) -> bool:
    """Returns whether a scheme that needs no calibration can hold the very weights that the `released` one stores."""
    as_released = scheme.model_copy(update={"activations": released.activations, "static": released.static})
    if (released.per, scheme.per) == ("tensor", "channel"):
        as_released = as_released.model_copy(update={"per": "tensor"})
    return as_released == released and not scheme.static


def block_of(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the rows and columns that share a scale in a matrix of this shape."""
    return shape[0] if scheme.per == "tensor" else scheme.rows_per_scale, scheme.group_size or shape[1]


def scale_suffix(scheme: Scheme, engine: Engine) -> str:
    """Returns the end of the name under which the engine reads the weight scales of a layer in this scheme."""
    return engine.fp8_groups.scale if scheme.has_fp8_groups else "weight_scale"


def scale_suffix_in(names: Container[str], prefix: str = "") -> str | None:
    """Returns how the name of a layer's weight scales ends, or None if it has none. Its names start with `prefix`."""
    return next((suffix for suffix in WEIGHT_SCALES if prefix + suffix in names), None)


def is_written(layer: Layer, scheme: Scheme, suffix: str) -> bool:
    """Returns whether our exports hold the layer's tensor whose name ends in `suffix`.

    A signed format's zero points are all zero, and several of vLLM's loaders for experts die on them.
    """
    return not (layer.kind == "experts" and is_optional(scheme, suffix))


def is_optional(scheme: Scheme, suffix: str) -> bool:
    """Returns whether a layer in this scheme can be decoded without the tensor whose name ends in `suffix`."""
    return "zero_point" in suffix and scheme.weights != "uint4"


def bits(scheme: Scheme) -> int:
    """Returns the bits that one weight takes in this scheme, without its share of the scales."""
    if scheme.weights in ("fp8_e4m3", "int8"):
        return 8
    return 6 if scheme.weights.startswith("fp6") else 4


def width_multiples(scheme: Scheme, in_an_expert: bool = False) -> tuple[int, int]:
    """Returns what a layer's rows and columns must divide by, for groups and packed words to come out whole."""
    if scheme.has_integer_groups and scheme.activations == "fp8_e4m3":
        return (256, 256) if in_an_expert else (128, 128)  # Its kernels work in whole tiles.
    packed = 8 if scheme.weights.endswith("int4") else 1
    return packed, scheme.group_size or (4 if (scheme.weights, scheme.activations) == ("int8", None) else packed)


def sharing_a_scale(schemes: Mapping[Layer, str]) -> list[list[Layer]]:
    """Returns the groups of layers that get one weight scale, since an engine would round them again to share one.

    For dense layers in INT8, the engines keep each layer's own.
    """
    groups = defaultdict(list)
    for layer, name in schemes.items():
        scheme = catalog.schemes().get(name)
        if scheme and scheme.per == "tensor" and layer.fused_matrix and (layer.expert or scheme.weights != "int8"):
            groups[layer.fused_matrix, name].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def is_rounded_in_one_step(scheme: Scheme) -> bool:
    """Returns whether BF16 weights need none of Quark's steps: in plain FP8, in MXFP4, and in signed INT4 in groups."""
    is_plain_fp8 = scheme.weights == "fp8_e4m3" and not scheme.has_fp8_groups
    return (
        is_plain_fp8
        or (scheme.weights, scheme.scale) == ("fp4", "e8m0")
        or (scheme.weights, scheme.per) == ("int4", "group")
    )
