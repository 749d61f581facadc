"""What a checkpoint's `quantization_config` declares, read as the engines read it."""

import re
from collections.abc import Container
from functools import cached_property
from typing import Any

from hyperquant.config.catalog import Scheme
from hyperquant.formats.quantization_config import UNQUANTIZED, QuantizationConfig, title_of
from hyperquant.model import storage
from hyperquant.model.checkpoint import EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.expansion.quark import LayerConfigs, scheme_of
from hyperquant.model.layer import Layer
from hyperquant.model.names import matches

_ROTATING = {"rotation", "quarot"}


class QuarkConfig(LayerConfigs, QuantizationConfig):
    """The `quantization_config` of a Quark checkpoint."""

    title = "Quark"
    exclusions_key = "exclude"
    second_scale = "weight_scale_2"

    @property
    def _algorithm_entries(self) -> list[dict[str, Any]]:
        listed = self.config.get("algo_config") or []
        if isinstance(listed, list):
            return listed
        return [listed]

    @cached_property
    def algorithms(self) -> set[str]:
        return {entry["name"] for entry in self._algorithm_entries}

    @cached_property
    def rotated(self) -> bool:
        for entry in self._algorithm_entries:
            is_only_online = entry.get("online_r1_rotation") and not (entry.get("r2") or entry.get("trainable"))
            if entry["name"] in _ROTATING and not is_only_online:
                return True
        return False

    @cached_property
    def first_rotation(self) -> dict[str, Any] | None:
        """The entry from which loaders learn that inputs are rotated, if there is one."""
        return next((entry for entry in self._algorithm_entries if entry["name"] == "rotation"), None)

    @property
    def quantizes_attention(self) -> bool:
        return self.config.get("softmax_quant_spec") is not None

    @property
    def has_kv_cache(self) -> bool:
        return bool(self._cache_patterns)

    def caches(self, layer: Layer) -> bool:
        return self.caches_module(layer.name)

    def caches_module(self, module: str) -> bool:
        """Returns whether the named module's output goes into a quantized KV cache."""
        return matches(module, self._cache_patterns)

    @property
    def main_scheme(self) -> Scheme | None:
        """That of the layers whose outputs are cached, where they have none of their own."""
        if not self._cache_patterns:
            return scheme_of(self.global_config)
        return scheme_of(self.layer_config(self._cache_patterns[0]))

    @property
    def _cache_patterns(self) -> list[str]:
        return list(self.config.get("export", {}).get("kv_cache_group") or ())

    def excludes(self, layer: str) -> bool:
        """Returns whether `exclude` lists the layer, by its name or by a regular expression."""
        if layer in self._excluded_names:
            return True
        return any(re.match(pattern, layer) for pattern in self._excluded_patterns)

    def excludes_experts(self, module: str) -> bool:
        """Returns whether `exclude` lists this module of all experts, or names any of its layers."""
        return self.excludes(module) or module in self._modules_with_excluded_experts

    def experts_config(self, module: str) -> dict[str, Any]:
        """Returns the Quark config of this module of all experts, for which that of any of its layers may stand."""
        return self.layer_config(self._first_entry_within.get(module, module))

    def covers(self, layer: Layer) -> bool:
        return bool(self.layer_config(layer.name).get("weight"))

    def loaded_as(self, engine_names: EngineNames, layer: Layer) -> list[str]:
        if layer.expert:
            is_excluded = self.excludes_experts(engine_names.name_of(layer))
            configs = [self.experts_config(engine_names.name_of(layer))]
        else:
            is_excluded = all(map(self.excludes, engine_names.names_of(layer)))
            configs = [self.layer_config(name) for name in engine_names.override_names(layer)]
        if is_excluded:
            return [UNQUANTIZED]
        if engine_names.ignores_override(layer):
            configs = [self.global_config]
        return [_title_of_config(config) for config in configs]

    def stored_tensors(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> dict[str, Tensor]:
        scale_name = storage.scale_suffix_in(present) or "weight_scale"
        return storage.stored_tensors(scheme, shape[0], shape[1], "F32", scale_name)

    def encoding(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> EncodedWeight:
        return storage.encoding(scheme, shape, present, self.packing)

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


def _title_of_config(config: dict[str, Any]) -> str:
    if not config.get("weight"):
        return UNQUANTIZED
    return title_of(scheme_of(config))
