"""What a checkpoint's `quantization_config` declares, read as the engines read it."""

import re
from collections.abc import Container
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from hyperquant.config.catalog import Scheme
from hyperquant.formats.quantization_config import UNQUANTIZED, QuantizationConfig, title_of
from hyperquant.model.checkpoint import EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.schemes import storage

_ROTATING = {"rotation", "quarot"}
# The blocks that we know, by their rows, their columns and whether their scales are E8M0.
_FP8_BLOCKS = {(128, 128, False): ("block", 128, "float"), (1, 32, True): ("group", 32, "e8m0")}


class QuarkConfig(QuantizationConfig):
    """The `quantization_config` of a Quark checkpoint."""

    title = "Quark"
    exclusions_key = "exclude"
    second_scale = "weight_scale_2"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._schemes: dict[str | None, Scheme | None] = {}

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
        for entry in self._algorithm_entries:
            if entry["name"] == "rotation":
                return entry
        return None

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
        return any(fnmatchcase(module, pattern) for pattern in self._cache_patterns)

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

    def layer_config(self, layer: str) -> dict[str, Any]:
        """Returns the named layer's own Quark config, or else the first matching pattern's, or else the global one."""
        entry = self._entry_for(layer)
        if entry is None:
            return self.global_config
        return dict(self._overrides[entry])

    @property
    def global_config(self) -> dict[str, Any]:
        """The Quark config of the layers that have no other."""
        return dict(self.config.get("global_quant_config") or {})

    def excludes_experts(self, module: str) -> bool:
        """Returns whether `exclude` lists this module of all experts, or names any of its layers."""
        return self.excludes(module) or module in self._modules_with_excluded_experts

    def experts_config(self, module: str) -> dict[str, Any]:
        """Returns the Quark config of this module of all experts, for which that of any of its layers may stand."""
        return self.layer_config(self._first_entry_within.get(module, module))

    def covers(self, layer: Layer) -> bool:
        return bool(self.layer_config(layer.name).get("weight"))

    def layer_scheme(self, layer: str) -> Scheme | None:
        entry = self._entry_for(layer)
        if entry not in self._schemes:
            self._schemes[entry] = scheme_of(self.layer_config(layer))
        return self._schemes[entry]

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
        return storage.encoding(scheme, shape, present, (self.config.get("export") or {}).get("pack_method", "reorder"))

    def _entry_for(self, layer: str) -> str | None:
        if layer in self._overrides:
            return layer
        for pattern in self._layer_patterns:
            if fnmatchcase(layer, pattern):
                return pattern
        return None

    @property
    def _overrides(self) -> dict[str, Any]:
        return self.config.get("layer_quant_config") or {}

    @cached_property
    def _first_entry_within(self) -> dict[str, str]:
        """For each module, the first of the overrides that names a layer inside it."""
        first: dict[str, str] = {}
        for key in self._overrides:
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
    def _layer_patterns(self) -> list[str]:
        return [key for key in self._overrides if "*" in key]

    @cached_property
    def _excluded_names(self) -> set[str]:
        return set(self.config.get("exclude") or ())

    @cached_property
    def _excluded_patterns(self) -> list[str]:
        patterns = []
        for entry in self._excluded_names:
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
        return patterns


def scheme_of(layer_config: dict[str, Any]) -> Scheme | None:
    """Returns how a layer with this Quark config is stored, or None for a format that we do not know."""
    weight_stages = _stages(layer_config.get("weight"))
    activation_stages = _stages(layer_config.get("input_tensors"))
    if not weight_stages:
        return None

    # The last stage may quantize the scales of the stage before it, instead of the weights.
    main = next(stage for stage in reversed(weight_stages) if not stage.get("is_scale_quant"))
    scale: Any
    if main is weight_stages[-1]:
        scale = main.get("scale_format")
    else:
        scale = weight_stages[-1]["dtype"].removeprefix("fp8_")
    if scale not in ("e8m0", "e5m3", "e4m3"):
        scale = "float"

    group_size = None
    if main["qscheme"] == "per_group":
        group_size = main["group_size"]
    per = main["qscheme"].removeprefix("per_")
    if per == "block":
        is_e8m0 = main.get("scale_type") == "float8_e8m0fnu"
        layout = _FP8_BLOCKS.get((*(main.get("block_size") or ()), is_e8m0))
        if layout is None or main["dtype"] != "fp8_e4m3":
            return None
        per, group_size, scale = layout
    activations = None
    if activation_stages:
        activations = activation_stages[0]["dtype"]
    try:
        return Scheme(
            weights=main["dtype"],
            per=per,
            group_size=group_size,
            scale=scale,
            two_stage=len(weight_stages) > 1,
            activations=activations,
            static=any(not stage["is_dynamic"] for stage in activation_stages),
        )
    except ValidationError:
        return None


def _title_of_config(config: dict[str, Any]) -> str:
    if not config.get("weight"):
        return UNQUANTIZED
    return title_of(scheme_of(config))


def _stages(spec: Any) -> list[dict[str, Any]]:
    """Quark writes a list for several stages of quantization, a mapping for one, and null for none."""
    if isinstance(spec, list):
        return spec
    if spec:
        return [spec]
    return []
