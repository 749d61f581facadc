"""What a checkpoint's `quantization_config` declares, read as the engines read it."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme

_RESCALING = {"awq", "smooth", "autosmoothquant"}
_ROTATING = {"rotation", "quarot"}


@dataclass(frozen=True)
class Declaration:
    config: dict[str, Any]

    @cached_property
    def algorithms(self) -> set[str]:
        listed = self.config.get("algo_config") or []
        return {entry["name"] for entry in (listed if isinstance(listed, list) else [listed])}

    @property
    def rotated(self) -> bool:
        return bool(self.algorithms & _ROTATING)

    @property
    def rescaled(self) -> bool:
        return self.rotated or bool(self.algorithms & _RESCALING)

    @property
    def packing(self) -> str:
        return str(self.config["export"]["pack_method"])

    @property
    def quantizes_attention(self) -> bool:
        return self.config.get("softmax_quant_spec") is not None

    def caches(self, layer: str) -> bool:
        """Whether the layer's output goes into a quantized KV cache."""
        return any(fnmatchcase(layer, pattern) for pattern in self.config["export"].get("kv_cache_group") or ())

    def excludes(self, layer: str) -> bool:
        return layer in self._excluded_names or any(re.match(p, layer) for p in self._excluded_patterns)

    def layer_config(self, layer: str) -> dict[str, Any]:
        special = self.config.get("layer_quant_config") or {}
        patterns = (layer,) if layer in special else (p for p in self._layer_patterns if fnmatchcase(layer, p))
        return dict(next((special[pattern] for pattern in patterns), self.config.get("global_quant_config") or {}))

    @cached_property
    def _layer_patterns(self) -> list[str]:
        return [key for key in self.config.get("layer_quant_config") or {} if "*" in key]

    @cached_property
    def _excluded_names(self) -> set[str]:
        return set(self.config.get("exclude") or ())

    @cached_property
    def _excluded_patterns(self) -> list[str]:
        return [entry[3:] for entry in self._excluded_names if entry.startswith("re:")]


def scheme_of(layer_config: dict[str, Any]) -> Scheme | None:
    """How a layer with this Quark config is stored, or None for a format that we do not know."""
    weight, activation = (_stages(layer_config.get(key)) for key in ("weight", "input_tensors"))
    if not weight:
        return None
    main = next(stage for stage in reversed(weight) if not stage.get("is_scale_quant"))
    scale = weight[-1]["dtype"].removeprefix("fp8_") if weight[-1] is not main else main.get("scale_format")
    try:
        return Scheme(
            weights=main["dtype"],
            per=main["qscheme"].removeprefix("per_"),
            group_size=main["group_size"] if main["qscheme"] == "per_group" else None,
            scale=scale if scale in ("e8m0", "e5m3", "e4m3") else "float",
            two_stage=len(weight) > 1,
            activations=activation[0]["dtype"] if activation else None,
            static=any(not stage["is_dynamic"] for stage in activation),
        )
    except ValidationError:
        return None


def name_of(scheme: Scheme | None) -> str | None:
    return next((name for name, known in catalog.schemes().items() if known == scheme), None)


def _stages(spec: Any) -> list[dict[str, Any]]:
    return spec if isinstance(spec, list) else [spec] if spec else []
