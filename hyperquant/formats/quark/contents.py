"""What the shared checks and the decoder ask of a Quark checkpoint, and the faults that only this format can have."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from hyperquant.config.catalog import Engine, name_of
from hyperquant.core.errors import Problem, some
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quark.declaration import QuarkConfig
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.storage import INPUT_ROTATION, scale_suffix, scale_suffix_in
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.online_rotation import is_mxfp4, takes_rotation

if TYPE_CHECKING:
    import torch

    from hyperquant.runtime.reader import Values


class Contents(ExportContents):
    @cached_property
    def declared(self) -> QuarkConfig:
        return QuarkConfig(self.export.config["quantization_config"])

    def own_faults(self) -> Iterator[Problem]:
        return chain(_missing_output_scales(self), _rotation_faults(self))

    def loading_faults(self, engine: Engine) -> Iterator[Problem]:
        return chain(_misnamed_scales(self, engine), _unloadable_rotations(self, engine))

    def input_scale(self, layer: Layer, values: "Values") -> "torch.Tensor | None":
        return values.get(f"{layer.name}.input_scale", values.get(f"{layer.name}.input_scale_2"))

    def output_scale(self, layer: Layer, values: "Values") -> "torch.Tensor | None":
        return values.get(f"{layer.name}.output_scale")


def _missing_output_scales(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each scale of the KV cache or of attention that the config calls for in vain."""
    declared = contents.declared
    outside_language_model = {layer.name for layer in contents.anatomy.layers if layer.role in ("mtp", "other")}
    for module, tensors in contents.modules.items():
        if module in outside_language_model or "weight" not in tensors or "output_scale" in tensors:
            continue
        quantizes_output = scale_suffix_in(tensors) and declared.layer_config(module).get("output_tensors")
        if declared.caches_module(module) or quantizes_output:
            yield Problem(f"{module}.output_scale", "This KV-cache or attention scale is missing.", REQUANTIZE)
    anatomy = contents.anatomy
    for layer in anatomy.layers:
        for piece in anatomy.keys_and_values_in(layer):
            # Quark's own exports of such a model declare the whole layer, and its pattern may match a piece too.
            is_declared = declared.caches(piece) and not declared.caches(layer)
            if is_declared and piece.name not in contents.modules:
                yield Problem(f"{piece.name}.output_scale", "This KV-cache scale is missing.", REQUANTIZE)


def _rotation_faults(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each way in which a loader would miss a rotation, or apply another one."""
    stored = contents.rotated_inputs
    entry = contents.declared.first_rotation or {}
    named = set((entry.get("online_config") or {}).get("online_rotation_layers") or ())
    if named - stored and not contents.shared_rotations:
        where = some((f"{name}.{INPUT_ROTATION}" for name in sorted(named - stored)), 2)
        yield Problem(where, "The config rotates this layer's input, but its matrix is missing.", REQUANTIZE)
    # Where another tool's config names no layer, Quark's importer works them out from the rest of the entry.
    must_be_named = named or contents.is_ours or not entry
    if stored - named and must_be_named:
        message = "Its weights are rotated, but the config does not say to rotate its input."
        yield Problem(some(sorted(stored - named), 2), message, REQUANTIZE)
    if contents.is_ours:
        yield from _other_matrices(contents)


def _other_matrices(contents: Contents) -> Iterator[Problem]:
    """Quark also writes trained matrices and ones of other sizes, which only its own importer applies."""
    # These import torch, which a plan does without.
    from hyperquant.runtime.reader import read_tensors
    from hyperquant.schemes.hadamard import is_sylvester

    entry = contents.declared.first_rotation or {}
    names = [f"{name}.{INPUT_ROTATION}" for name in sorted(contents.rotated_inputs)]
    for name, matrix in read_tensors(contents.export, names).items():
        size = entry.get("rotation_size") or len(matrix)
        if contents.export.tensors[name].dtype != "I8" or not is_sylvester(matrix) or len(matrix) != size:
            message = f"It is not Sylvester's Hadamard matrix of size {size} in INT8, the only one that engines apply."
            yield Problem(name, message, REQUANTIZE)


def _unloadable_rotations(contents: Contents, engine: Engine) -> Iterator[Problem]:
    """Yields a fault if the engine cannot rotate these layers' inputs."""
    stored = contents.rotated_inputs
    fix = f"Quantize it again with engine={engine.name}."
    if contents.shared_rotations:
        yield Problem(some(contents.shared_rotations), f"{engine.title} reads only each layer's own rotation.", fix)
    if not stored:
        return
    if not engine.online_rotation:
        yield Problem(some(sorted(stored), 2), f"Its input must be rotated, which {engine.title} does not do.", fix)
        return

    yield from _other_matrices(contents)
    engine_names = EngineNames(contents.export, engine)
    schemes = {layer.name: name_of(layer.scheme) for layer in contents.quantized}
    refused = []
    for group in in_fused_groups(contents.anatomy.layers):
        names = [layer.name for layer in group]
        loads = all(is_mxfp4(schemes.get(layer.name)) and takes_rotation(layer, engine_names) for layer in group)
        if not stored.isdisjoint(names) and not (loads and stored.issuperset(names)):
            refused += names
    if refused:
        message = f"{engine.title} rotates only MXFP4 layers of attention and dense MLPs, and fused ones all alike."
        yield Problem(some(refused, 2), message, fix)


def _misnamed_scales(contents: Contents, engine: Engine) -> Iterator[Problem]:
    misnamed = []
    for layer in contents.quantized:
        suffix = scale_suffix_in(layer.tensors)
        if suffix and layer.scheme and layer.scheme.has_fp8_groups and suffix != scale_suffix(layer.scheme, engine):
            misnamed.append(f"{layer.name}.{suffix}")
    if misnamed:
        message = f"{engine.title} reads these scales as {engine.fp8_groups.scale}."
        fix = f"Quantize it again with engine={engine.name}, or name the engine that it was made for with --engine."
        yield Problem(some(misnamed, 1), message, fix)
