"""The export holds the tensors that its config and its source call for, and an engine loads them as they are stored.

No weights are read. No loader reports a layer that it misreads.
"""

from collections import defaultdict
from collections.abc import Iterator

from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem, some
from hyperquant.formats.checks.contents import ExportContents, Quantized
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quantization_config import UNQUANTIZED, QuantizationConfig, codes_suffix_in, title_of
from hyperquant.model.engine_names import EngineNames, module_of
from hyperquant.model.layer import Layer
from hyperquant.model.names import common_name, usual_module
from hyperquant.model.storage import agree, is_optional, scale_suffix_in

_FIX = "Quantize it again with hyperquant, which writes the engine's names too."


def check_structure(contents: ExportContents) -> Iterator[Problem]:
    """Yields a fault for each tensor of the export that is missing, or is not stored as the config declares."""
    yield from _gaps(contents)
    yield from _lost_tensors(contents)
    yield from _exclusions(contents)
    for layer in contents.quantized:
        yield from layout_faults(contents.declared, layer)


def layout_faults(declared: QuantizationConfig, layer: Quantized) -> Iterator[Problem]:
    """Yields a fault for each of the layer's tensors that is missing, or has the wrong type or shape."""
    if layer.scheme is None:
        return
    for suffix, expected in declared.stored_tensors(layer.scheme, layer.shape, layer.tensors).items():
        found = layer.tensors.get(suffix)
        if found is None and not is_optional(layer.scheme, suffix):
            yield Problem(f"{layer.name}.{suffix}", "This tensor is missing.", REQUANTIZE)
        elif found and not agree(found, expected):
            wanted = f"{expected.dtype} {list(expected.shape)}"
            message = f"It is {found.dtype} {list(found.shape)}, but the config declares {wanted}."
            yield Problem(f"{layer.name}.{suffix}", message, REQUANTIZE)


def _lost_tensors(contents: ExportContents) -> Iterator[Problem]:
    source, anatomy = contents.source, contents.source_anatomy
    if source is None or anatomy is None:
        return
    missing = {name for name in source.tensors if not contents.counterpart(name)}
    if source.is_tied and anatomy.head and not anatomy.head_is_embedding:
        missing.discard(anatomy.head.tensor)
    # A tensor of all experts lives on as one tensor for each.
    experts = [layer for layer in anatomy.layers if layer.is_stacked and layer.tensor in missing]
    for expert in experts:
        missing -= {expert.tensor, expert.stacked_bias}
        names = (expert.weight_name, expert.bias_name) if expert.stacked_bias else (expert.weight_name,)
        missing.update(name for name in names if not contents.counterpart(name))
    for name in sorted(missing):
        yield Problem(name, "The source has this tensor, but it is missing.", REQUANTIZE)


def _gaps(contents: ExportContents) -> Iterator[Problem]:
    """The losses that show without a source. The source may have had them too."""
    for module, tensors in contents.modules.items():
        if scale_suffix_in(tensors) and not codes_suffix_in(tensors):
            yield Problem(f"{module}.weight", "Its scale is there, but it is missing.", REQUANTIZE)
    anatomy, head = contents.stored_anatomy, usual_module("head")
    if anatomy.embedding is None:
        yield Problem(usual_module("embedding"), "The embedding is missing.", REQUANTIZE)
    elif anatomy.head_is_embedding and contents.export.is_tied is False and head not in contents.modules:
        yield Problem(f"{head}.weight", "The config does not tie it, but it is missing.", REQUANTIZE)
    for block in range(contents.export.size("num_hidden_layers")):
        if block >= len(anatomy.blocks) or not anatomy.blocks[block]:
            yield Problem(f"layers.{block}", "The config calls for this block, but it is missing.", REQUANTIZE)


def _exclusions(contents: ExportContents) -> Iterator[Problem]:
    declared = contents.declared
    key = declared.exclusions_key
    quantized_names = {layer.name for layer in contents.quantized}
    for plain in contents.stored_anatomy.layers:
        if scale_suffix_in(contents.modules.get(plain.name, {})):
            continue
        # A quantized head is no matrix of floats, so it looks as if the embedding stood in for it.
        if plain.role == "head" and plain.name in quantized_names:
            continue
        if declared.excludes(plain.name) or declared.excludes(common_name(plain.name)):
            continue
        if declared.covers(plain):
            dtype = contents.export.tensors[plain.tensor].dtype
            message = f"It is {dtype}, but it is missing from `{key}`, so the config declares it quantized."
            yield Problem(plain.name, message, f"Add it to quantization_config.{key}, or quantize again.")
    for layer in contents.quantized:
        if declared.excludes(layer.name):
            yield Problem(layer.name, f"It is quantized, but listed in `{key}`.", REQUANTIZE)


def misread_layers(contents: ExportContents, engine: Engine) -> Iterator[Problem]:
    """Yields a fault for each kind of layer whose entry in the config the engine does not find.

    A layer that the engine knows by its own name is judged by `check_structure`.
    """
    declared = contents.declared
    engine_names = EngineNames(contents.export, engine)
    stored = {layer.name: title_of(layer.scheme) for layer in contents.quantized}
    # That a block's experts share one scheme is a rule of its own, so the first stands for all.
    first_of_module: dict[str, Layer] = {}
    for layer in contents.anatomy.layers:
        first_of_module.setdefault(module_of(layer), layer)

    misread = defaultdict(list)
    for layer in first_of_module.values():
        has_own_name = engine_names.override_names(layer) == [layer.name] and not engine_names.fused_name(layer)
        if has_own_name and not engine_names.ignores_override(layer):
            continue
        written = stored.get(layer.name, UNQUANTIZED)
        loaded = " and ".join(dict.fromkeys(declared.loaded_as(engine_names, layer)))
        if loaded != written:
            misread[written, loaded].append(layer)

    for (written, loaded), layers in misread.items():
        names = engine_names.fused_name(layers[0]) or " and ".join(engine_names.override_names(layers[0]))
        cause = f"looks for {names} in the config"
        if written != UNQUANTIZED and engine_names.ignores_override(layers[0]):
            cause = "ignores the config's entry for it"
        message = f"It is {written}, but {engine.title} {cause}, and so loads it as {loaded}."
        yield Problem(some(map(module_of, layers), 2), message, _FIX)
