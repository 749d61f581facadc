"""The export holds the tensors that its config and its source call for. Only headers are read."""

from collections.abc import Iterator

from hyperquant.core.errors import Problem
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quark.contents import Contents, Quantized
from hyperquant.model.checkpoint import FLOATS, Tensor
from hyperquant.model.names import common_name, usual_end
from hyperquant.schemes.storage import is_optional, scale_suffix_in


def check_structure(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each tensor of the export that is missing, or is not stored as the config declares."""
    yield from _lost_tensors(contents)
    yield from _exclusions(contents)
    for layer in contents.quantized:
        yield from layout_faults(layer)
    yield from _missing_output_scales(contents)


def layout_faults(layer: Quantized) -> Iterator[Problem]:
    """Yields a fault for each of the layer's tensors that is missing, or has the wrong type or shape."""
    for suffix, expected in layer.expected().items():
        found = layer.tensors.get(suffix)
        if found is None and layer.scheme and not is_optional(layer.scheme, suffix):
            yield Problem(f"{layer.name}.{suffix}", "This tensor is missing.", REQUANTIZE)
        elif found and not _agree(found, expected):
            message = f"It is {_describe(found)}, but the config declares {_describe(expected)}."
            yield Problem(f"{layer.name}.{suffix}", message, REQUANTIZE)


def _agree(found: Tensor, expected: Tensor) -> bool:
    types = {found.dtype, expected.dtype}
    same_kind = len(types) == 1 or types <= set(FLOATS) or types == {"U8", "F8_E8M0"}
    return same_kind and _squeezed_shape(found) == _squeezed_shape(expected)


def _squeezed_shape(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _missing_output_scales(contents: Contents) -> Iterator[Problem]:
    declared = contents.declared
    outside_language_model = {layer.name for layer in contents.plain if layer.role == "other"}
    for module, tensors in contents.modules.items():
        if module in outside_language_model or "weight" not in tensors or "output_scale" in tensors:
            continue
        quantizes_output = scale_suffix_in(tensors) and declared.layer_config(module).get("output_tensors")
        if declared.caches(module) or quantizes_output:
            yield Problem(f"{module}.output_scale", "This KV-cache or attention scale is missing.", REQUANTIZE)
    anatomy = contents.anatomy
    for layer in anatomy.layers:
        for piece in anatomy.keys_and_values_in(layer):
            # Quark's own exports of such a model declare the whole layer, and its pattern may match a piece too.
            is_declared = declared.caches(piece.name) and not declared.caches(layer.name)
            if is_declared and piece.name not in contents.modules:
                yield Problem(f"{piece.name}.output_scale", "This KV-cache scale is missing.", REQUANTIZE)


def _lost_tensors(contents: Contents) -> Iterator[Problem]:
    source = contents.source
    anatomy = contents.source_anatomy
    yield from _gaps(contents)
    if source is None or anatomy is None:
        return
    missing = {name for name in source.tensors if not contents.counterpart(name)}
    if source.is_tied and anatomy.head and not anatomy.head_is_embedding:
        missing.discard(anatomy.head.tensor)
    # A tensor of all experts lives on as one tensor for each.
    experts = [layer for layer in anatomy.layers if layer.is_stacked and layer.tensor in missing]
    for expert in experts:
        missing.discard(expert.tensor)
    for expert in experts:
        if not contents.counterpart(expert.weight_name):
            missing.add(expert.weight_name)
        if expert.stacked_bias:
            missing.discard(expert.stacked_bias)
            if not contents.counterpart(expert.bias_name):
                missing.add(expert.bias_name)
    for name in sorted(missing):
        yield Problem(name, "The source has this tensor, but it is missing.", REQUANTIZE)


def _gaps(contents: Contents) -> Iterator[Problem]:
    """The losses that show without a source. The source may have had them too."""
    for module, tensors in contents.modules.items():
        if scale_suffix_in(tensors) and "weight" not in tensors:
            yield Problem(f"{module}.weight", "Its scale is there, but it is missing.", REQUANTIZE)
    anatomy = contents.stored_anatomy
    if anatomy.embedding is None:
        yield Problem(usual_end("embedding"), "The embedding is missing.", REQUANTIZE)
    elif (
        anatomy.head_is_embedding
        and contents.export.setting("tie_word_embeddings") is False
        and usual_end("head") not in contents.modules
    ):
        yield Problem(f"{usual_end('head')}.weight", "The config does not tie it, but it is missing.", REQUANTIZE)
    for block in range(contents.export.setting("num_hidden_layers") or 0):
        if block >= len(anatomy.blocks) or not anatomy.blocks[block]:
            yield Problem(f"layers.{block}", "The config calls for this block, but it is missing.", REQUANTIZE)


def _exclusions(contents: Contents) -> Iterator[Problem]:
    declared = contents.declared
    quantized_names = {layer.name for layer in contents.quantized}
    for plain in contents.plain:
        # A quantized head is no matrix of floats, so it looks as if the embedding stood in for it.
        if plain.role == "head" and plain.name in quantized_names:
            continue
        if declared.excludes(plain.name) or declared.excludes(common_name(plain.name)):
            continue
        config = declared.layer_config(plain.name)
        if config.get("weight"):
            dtype = contents.export.tensors[plain.tensor].dtype
            message = f"It is {dtype}, but it is missing from `exclude`, so the config declares it quantized."
            yield Problem(plain.name, message, "Add it to quantization_config.exclude, or quantize again.")
    for layer in contents.quantized:
        if declared.excludes(layer.name):
            yield Problem(layer.name, "It is quantized, but listed in `exclude`.", REQUANTIZE)
