"""What the `quantization_config` of a compressed-tensors checkpoint declares, read as the engines read it."""

import re
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

from pydantic import BaseModel

from hyperquant.config.catalog import Scheme
from hyperquant.formats.compressed_tensors import layout
from hyperquant.formats.quantization_config import UNQUANTIZED, QuantizationConfig, title_of
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.expansion.compressed_groups import Arguments, Group, scheme_of
from hyperquant.model.layer import Layer
from hyperquant.model.names import common_name, usual_leaf

METHOD = "compressed-tensors"
EVERY_LAYER = "Linear"
"""The target that stands for all layers that no other names."""

# transformers and a checkpoint may nest a language model and its towers differently, and engines take either.
_WRAPPERS = re.compile(r"\b(model|language_model)\.|(?<=vision_tower\.)vision_model\.")


class _Config(BaseModel):
    config_groups: dict[str, Group] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    kv_cache_scheme: Arguments | None = None
    applied_algorithms: list[str] | None = None
    """A key of our own, which loaders pass over."""


class _Targets:
    """Names and regular expressions, as `ignore` and a group's `targets` list them."""

    def __init__(self, entries: Iterable[str], is_ours: bool) -> None:
        # Our exports list each name as it is looked up, and two of them may differ only in such a wrapper.
        self._unwrapped: Callable[[str], str] = str if is_ours else partial(_WRAPPERS.sub, "")
        self._names = set()
        self._patterns = []
        for entry in entries:
            if not entry.startswith("re:"):
                self._names.add(self._unwrapped(entry))
                continue
            try:
                self._patterns.append(re.compile(entry.removeprefix("re:")))
            except re.error as error:
                raise ValueError(f"'{entry}' is not a regular expression") from error

    def lists(self, layer: str) -> bool:
        return self._unwrapped(layer) in self._names

    def matches(self, layer: str) -> bool:
        return self.lists(layer) or any(pattern.match(layer) for pattern in self._patterns)


def is_declared(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint's config says that it is in this format."""
    config = checkpoint.config.get("quantization_config")
    return isinstance(config, dict) and config.get("quant_method") == METHOD


class CompressedConfig(QuantizationConfig):
    """Raises ValueError for a config that is not laid out as compressed-tensors writes it.

    `recorded_elsewhere` are the algorithms of a checkpoint whose config does not list them.
    """

    title = METHOD
    exclusions_key = "ignore"
    second_scale = "weight_global_scale"

    def __init__(self, config: dict[str, Any], recorded_elsewhere: Iterable[str] = ()) -> None:
        super().__init__(config)
        parsed = _Config.model_validate(config)
        self.kv_cache = parsed.kv_cache_scheme
        self.lists_algorithms = parsed.applied_algorithms is not None
        self._algorithms = {*(parsed.applied_algorithms or ()), *recorded_elsewhere}
        self._ignored = _Targets(parsed.ignore or (), self.lists_algorithms)
        self._groups = []
        self.reordered_groups = []
        for name, group in parsed.config_groups.items():
            if group.weights:
                if group.weights.is_reordered:
                    self.reordered_groups.append(name)
                self._groups.append((_Targets(group.targets, self.lists_algorithms), scheme_of(group, parsed.format)))
                # Such an observer clips the largest weights, as error feedback may.
                if "mse" in (group.weights.observer or ""):
                    self._algorithms.add("clip")

    @property
    def algorithms(self) -> set[str]:
        return self._algorithms

    @property
    def rotated(self) -> bool:
        return "rotation" in self._algorithms

    @property
    def has_kv_cache(self) -> bool:
        return self.kv_cache is not None

    def caches(self, layer: Layer) -> bool:
        return self.has_kv_cache and layer.role == "attention" and layer.projection in ("k", "v")

    def excludes(self, layer: str) -> bool:
        return self._ignored.matches(layer)

    def covers(self, layer: Layer) -> bool:
        # Few routers are linear layers in transformers, so other tools leave them out of `ignore`.
        if layer.part == "router" and not self.lists_algorithms:
            return False
        return self.has_group_for(layer.name)

    def has_group_for(self, layer: str) -> bool:
        """Whether any group targets the named layer."""
        return self._group_of(layer, common_name(layer)) is not None

    def layer_scheme(self, layer: str) -> Scheme | None:
        number = self._group_of(layer, common_name(layer))
        if number is None:
            return None
        return self._groups[number][1]

    def loaded_as(self, engine_names: EngineNames, layer: Layer) -> list[str]:
        names = engine_names.names_of(layer)
        if layer.expert:
            names = [_first_expert(names[0])]
        if all(map(self.excludes, names)):
            return [UNQUANTIZED]

        fused_name = engine_names.fused_name(layer)
        if engine_names.ignores_override(layer):
            names = [EVERY_LAYER]
        elif fused_name and self._group_of(fused_name) is not None:
            names = [fused_name]
        numbers = map(self._group_of, names)
        return [UNQUANTIZED if number is None else title_of(self._groups[number][1]) for number in numbers]

    def stored_tensors(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> dict[str, Tensor]:
        return layout.stored_tensors(scheme, shape[0], shape[1], "F32")

    def encoding(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> EncodedWeight:
        return layout.encoding(scheme, shape)

    def _group_of(self, *spellings: str) -> int | None:
        """The number of the first group that names the layer, or else of that for every layer."""
        for name in (*spellings, EVERY_LAYER):
            for number, (targets, _) in enumerate(self._groups):
                if targets.lists(name) or (name != EVERY_LAYER and targets.matches(name)):
                    return number
        return None


def _first_expert(module: str) -> str:
    """Engines judge a module of all experts by the entries for its first."""
    return f"{module}.0.{usual_leaf('experts', 'down')}"
