"""What a Quark checkpoint declares, read as the engines read it, and the faults that only this format can have."""

import re
from collections.abc import Container, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from hyperquant.config.catalog import Engine, Scheme, name_of
from hyperquant.core.errors import Problem, some
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quantization_config import UNQUANTIZED, QuantizationConfig, title_of
from hyperquant.model.checkpoint import EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.expansion.quark import LayerConfigs, scheme_of, stages
from hyperquant.model.layer import Layer
from hyperquant.model.names import matches
from hyperquant.model.storage import INPUT_ROTATION, encoding, scale_suffix, scale_suffix_in, stored_tensors
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.online_rotation import is_mxfp4, takes_rotation


class QuarkConfig(LayerConfigs, QuantizationConfig):
    """The `quantization_config` of a Quark checkpoint."""

    title = "Quark"
    exclusions_key = "exclude"
    second_scale = "weight_scale_2"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        entries = stages(config.get("algo_config"))
        self.algorithms = {str(entry.get("name") or "an unnamed algorithm") for entry in entries}
        self.rotated = any(map(_rotates_weights, entries))
        self.first_rotation = next((entry for entry in entries if entry.get("name") == "rotation"), {})
        """The entry from which loaders learn that inputs are rotated, which is empty if there is none."""
        self.quantizes_attention = config.get("softmax_quant_spec") is not None
        self.cache_patterns = list((config.get("export") or {}).get("kv_cache_group") or ())
        """Those of the modules whose outputs go into a quantized KV cache."""
        self.has_kv_cache = bool(self.cache_patterns)

    @property
    def main_scheme(self) -> Scheme | None:
        """That of the layers whose outputs are cached, where they have none of their own."""
        return self.layer_scheme(self.cache_patterns[0]) if self.cache_patterns else scheme_of(self.global_config)

    def caches(self, layer: Layer) -> bool:
        return matches(layer.name, self.cache_patterns)

    def output_scale(self, layer: Layer) -> str:
        return f"{layer.name}.output_scale"

    def excludes(self, layer: str) -> bool:
        """Returns whether `exclude` lists the layer, by its name or by a regular expression."""
        return layer in self._excluded_names or any(re.match(pattern, layer) for pattern in self._excluded_patterns)

    def covers(self, layer: Layer) -> bool:
        return bool(self.layer_config(layer.name).get("weight"))

    def loaded_as(self, engine_names: EngineNames, layer: Layer) -> list[str]:
        if layer.expert:
            # The entry for any one of its layers stands for a module of all experts.
            module = engine_names.name_of(layer)
            is_excluded = self.excludes(module) or module in self._modules_with_excluded_experts
            configs = [self.layer_config(self._first_entry_within.get(module, module))]
        else:
            is_excluded = all(map(self.excludes, engine_names.names_of(layer)))
            configs = [self.layer_config(name) for name in engine_names.override_names(layer)]
        if is_excluded:
            return [UNQUANTIZED]
        if engine_names.ignores_override(layer):
            configs = [self.global_config]
        return [title_of(scheme_of(config)) if config.get("weight") else UNQUANTIZED for config in configs]

    def stored_tensors(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> dict[str, Tensor]:
        return stored_tensors(scheme, shape[0], shape[1], "F32", scale_suffix_in(present) or "weight_scale")

    def encoding(
        self, scheme: Scheme, shape: tuple[int, ...], present: Container[str], prefix: str = ""
    ) -> EncodedWeight:
        return encoding(scheme, shape, present, self.packing, prefix)

    @cached_property
    def _first_entry_within(self) -> dict[str, str]:
        """For each module, the first of the overrides that names a layer inside it."""
        first: dict[str, str] = {}
        for key in self.overrides:
            if "*" in key:
                continue
            module = key
            while "." in module:
                module = module.rpartition(".")[0]
                first.setdefault(module, key)
        return first

    @cached_property
    def _modules_with_excluded_experts(self) -> set[str]:
        return {f"{name.partition('.experts.')[0]}.experts" for name in self._excluded_names if ".experts." in name}

    @cached_property
    def _excluded_names(self) -> set[str]:
        return set(self.config.get("exclude") or ())

    @cached_property
    def _excluded_patterns(self) -> list[str]:
        return [entry.removeprefix("re:") for entry in self._excluded_names if entry.startswith("re:")]


def _rotates_weights(algorithm: dict[str, Any]) -> bool:
    is_only_online = algorithm.get("online_r1_rotation") and not (algorithm.get("r2") or algorithm.get("trainable"))
    return algorithm.get("name") in ("rotation", "quarot") and not is_only_online


class Contents(ExportContents):
    @cached_property
    def declared(self) -> QuarkConfig:
        return QuarkConfig(self.export.config["quantization_config"])

    def own_faults(self) -> Iterator[Problem]:
        return chain(_missing_output_scales(self), _rotation_faults(self))

    def loading_faults(self, engine: Engine) -> Iterator[Problem]:
        return chain(_misnamed_scales(self, engine), _unloadable_rotations(self, engine))


def _missing_output_scales(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each scale of the KV cache or of attention that the config calls for in vain."""
    declared = contents.declared
    outside_language_model = {layer.name for layer in contents.anatomy.layers if layer.role in ("mtp", "other")}
    for module, tensors in contents.modules.items():
        if module in outside_language_model or "weight" not in tensors or "output_scale" in tensors:
            continue
        quantizes_output = scale_suffix_in(tensors) and declared.layer_config(module).get("output_tensors")
        if matches(module, declared.cache_patterns) or quantizes_output:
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
    entry = contents.declared.first_rotation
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

    names = [f"{name}.{INPUT_ROTATION}" for name in sorted(contents.rotated_inputs)]
    for name, matrix in read_tensors(contents.export, names).items():
        size = contents.declared.first_rotation.get("rotation_size") or len(matrix)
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
