"""What a checkpoint's `quantization_config` declares, read as the engines read it."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme

_RESCALING = {"awq", "smooth", "autosmoothquant"}
_ROTATING = {"rotation", "quarot"}
# The blocks that we know, by their rows, their columns and whether their scales are E8M0.
_FP8_BLOCKS = {(128, 128, False): ("block", 128, "float"), (1, 32, True): ("group", 32, "e8m0")}


@dataclass(frozen=True)
class QuarkConfig:
    """Answers questions about `config`, the `quantization_config` of a Quark checkpoint."""

    config: dict[str, Any]
    _schemes: dict[str | None, Scheme | None] = field(default_factory=dict, compare=False)

    @property
    def _algorithm_entries(self) -> list[dict[str, Any]]:
        listed = self.config.get("algo_config") or []
        if isinstance(listed, list):
            return listed
        return [listed]

    @cached_property
    def algorithms(self) -> set[str]:
        """The names of the algorithms that were applied."""
        return {entry["name"] for entry in self._algorithm_entries}

    @cached_property
    def rotated(self) -> bool:
        """Whether the weights were rotated in a way that the export does not record, and so cannot be undone."""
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
    def rescaled(self) -> bool:
        """Whether an algorithm changed the size of the weights' rows and columns."""
        return self.rotated or bool(self.algorithms & _RESCALING)

    @property
    def packing(self) -> str:
        """The order of 4-bit integers within a word: "order" or "reorder"."""
        return str(self.config["export"]["pack_method"])

    @property
    def quantizes_attention(self) -> bool:
        """Whether attention itself runs in a quantized type."""
        return self.config.get("softmax_quant_spec") is not None

    def caches(self, layer: str) -> bool:
        """Returns whether the named layer's output goes into a quantized KV cache."""
        patterns = self.config["export"].get("kv_cache_group") or ()
        return any(fnmatchcase(layer, pattern) for pattern in patterns)

    @property
    def cached_config(self) -> dict[str, Any]:
        """The Quark config of the layers whose outputs are cached, where they have none of their own."""
        patterns = self.config["export"].get("kv_cache_group")
        if not patterns:
            return self.global_config
        return self.layer_config(patterns[0])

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

    def layer_scheme(self, layer: str) -> Scheme | None:
        """Returns how the named layer is declared to be stored, or None for a format that we do not know."""
        entry = self._entry_for(layer)
        if entry not in self._schemes:
            self._schemes[entry] = scheme_of(self.layer_config(layer))
        return self._schemes[entry]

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


def name_of(scheme: Scheme | None) -> str | None:
    """Returns the scheme's name in the catalog, or None if it is not there."""
    for name, known in catalog.schemes().items():
        if known == scheme:
            return name
    return None


def _stages(spec: Any) -> list[dict[str, Any]]:
    """Quark writes a list for several stages of quantization, a mapping for one, and null for none."""
    if isinstance(spec, list):
        return spec
    if spec:
        return [spec]
    return []
