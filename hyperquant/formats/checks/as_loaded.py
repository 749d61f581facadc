"""Finds the layers that an engine would load otherwise than they are stored. No loader reports these."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem, some
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.declared import UNQUANTIZED, title_of
from hyperquant.model.engine_names import EngineNames, module_of, stacked_experts_among
from hyperquant.model.layer import Layer

_FIX = "Quantize it again with hyperquant, which writes the engine's names too."


def misread_layers(contents: ExportContents, engine: Engine) -> Iterator[Problem]:
    """Yields a fault for each kind of layer whose entry in the config the engine does not find.

    A layer that the engine knows by its own name is judged in structure.py.
    """
    declared = contents.declared
    engine_names = EngineNames(contents.export, engine)
    stored = {layer.name: layer.scheme for layer in contents.quantized}
    misread = defaultdict(list)
    for layer in _one_of_each_module(contents.anatomy.layers):
        has_own_name = engine_names.override_names(layer) == [layer.name] and not engine_names.fused_name(layer)
        if has_own_name and not engine_names.ignores_override(layer):
            continue
        written = UNQUANTIZED
        if layer.name in stored:
            written = title_of(stored[layer.name])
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

    for module in dict.fromkeys(stacked_experts_among(contents.export, contents.anatomy.outside)):
        is_plain = not any("scale" in suffix for suffix in contents.modules.get(module, ()))
        if is_plain and not declared.excludes_experts(module):
            key = declared.exclusions_key
            message = f"They are {UNQUANTIZED}, but missing from `{key}`, so {engine.title} loads them as quantized."
            yield Problem(module, message, _FIX)


def unshared_scales(contents: ExportContents, engine: Engine) -> Iterator[Problem]:
    """Yields a fault if NVFP4 layers that the engine runs as one have different second scales. It keeps only one."""
    from hyperquant.runtime.reader import read_tensors  # It imports torch, which the checks of headers do without.

    second_scale = contents.declared.second_scale
    # In int4_fp8 the tensor of that name has a scale for each row, and engines keep them all.
    in_nvfp4 = {layer.name for layer in contents.quantized if layer.scheme and layer.scheme.scale == "e4m3"}
    groups = defaultdict(list)
    for layer in contents.anatomy.layers:
        name = f"{layer.name}.{second_scale}"
        if layer.name not in in_nvfp4 or name not in contents.export.tensors:
            continue
        if layer.fused_matrix:
            groups[layer.fused_matrix].append(name)

    # Opening a shard means reading its whole header, so all scales are read at once.
    present = {file for file in contents.export.weight_files if contents.export.path(file).is_file()}
    readable = []
    for names in groups.values():
        readable += [name for name in names if contents.export.tensors[name].file in present]
    scales = read_tensors(contents.export, readable)

    unshared: dict[str, list[str]] = defaultdict(list)
    for (title, _), names in groups.items():
        values = {tuple(scales[name].flatten().tolist()) for name in names if name in scales}
        if len(values) > 1:
            unshared[title] += names
    for title, names in unshared.items():
        message = f"{engine.title} fuses {title} and keeps one {second_scale} for them, but theirs differ."
        yield Problem(some(names, 2), message, "Quantize it again with hyperquant, which gives them one.")


def _one_of_each_module(layers: Iterable[Layer]) -> Iterable[Layer]:
    """That a block's experts share one scheme is a rule of its own."""
    first: dict[str, Layer] = {}
    for layer in layers:
        first.setdefault(module_of(layer), layer)
    return first.values()
