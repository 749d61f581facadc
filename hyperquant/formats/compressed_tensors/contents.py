"""What a compressed-tensors checkpoint declares, read as the engines read it, and the faults that only it can have."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

from pydantic import BaseModel, ValidationError

from hyperquant.config.catalog import Engine, Scheme, name_of
from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.compressed_tensors import in_transformers, layout
from hyperquant.formats.findings import REQUANTIZE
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
_CONFIG = "config.json: quantization_config"
_THEIR_RECIPE = "recipe.yaml"
# llm-compressor saves its recipe beside the weights. These are its steps, each as Quark's closest algorithm.
_MODIFIERS = {"Quantization": None, "GPTQ": "gptq", "AutoRound": "gptq", "AWQ": "awq", "SmoothQuant": "smooth"}
_ANY_ALGORITHM = {"smooth", "gptq"}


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
        parsed = _Config.model_validate(config)
        self.kv_cache = parsed.kv_cache_scheme
        self.has_kv_cache = self.kv_cache is not None
        self.lists_algorithms = parsed.applied_algorithms is not None
        self.algorithms = {*(parsed.applied_algorithms or ()), *recorded_elsewhere}
        self.rotated = "rotation" in self.algorithms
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
                    self.algorithms.add("clip")

    def caches(self, layer: Layer) -> bool:
        return self.has_kv_cache and layer.role == "attention" and layer.projection in ("k", "v")

    def output_scale(self, layer: Layer) -> str | None:
        of_keys, of_values = layout.cache_scale_names(layer)
        return {"k": of_keys, "v": of_values}.get(str(layer.projection))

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
        return None if number is None else self._groups[number][1]

    def loaded_as(self, engine_names: EngineNames, layer: Layer) -> list[str]:
        names = engine_names.names_of(layer)
        if layer.expert:
            # Engines judge a module of all experts by the entries for its first.
            names = [f"{names[0]}.0.{usual_leaf('experts', 'down')}"]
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

    def encoding(
        self, scheme: Scheme, shape: tuple[int, ...], present: Container[str], prefix: str = ""
    ) -> EncodedWeight:
        return layout.encoding(scheme, shape, prefix)

    def _group_of(self, *spellings: str) -> int | None:
        """The number of the first group that names the layer, or else of that for every layer."""
        for name in (*spellings, EVERY_LAYER):
            for number, (targets, _) in enumerate(self._groups):
                if targets.lists(name) or (name != EVERY_LAYER and targets.matches(name)):
                    return number
        return None


class Contents(ExportContents):
    @cached_property
    def declared(self) -> CompressedConfig:
        config = self.export.config["quantization_config"]
        if "applied_algorithms" in config:
            return CompressedConfig(config)
        return CompressedConfig(config, _ANY_ALGORITHM if self.their_algorithms is None else self.their_algorithms)

    @cached_property
    def their_algorithms(self) -> set[str] | None:
        """The algorithms in llm-compressor's recipe. None if there is no such file, or if it has other steps."""
        if _THEIR_RECIPE not in self.export.files:
            return None
        text = self.export.path(_THEIR_RECIPE).read_text(errors="replace")
        modifiers = set(re.findall(r"(\w+)Modifier:", text))
        if not modifiers or modifiers - _MODIFIERS.keys():
            return None
        return set(filter(None, map(_MODIFIERS.get, modifiers)))

    def config_fault(self) -> Problem | None:
        """The fault that keeps anything else from being checked or run, if there is one.

        Raises RequestError if the checkpoint uses a part of this format that cannot be read.
        """
        config = self.export.config["quantization_config"]
        for key, feature in {"transform_config": "transforms", "sparsity_config": "sparsity"}.items():
            if config.get(key):
                message = f"hyperquant cannot read a checkpoint with compressed-tensors' {feature}."
                raise RequestError(Problem(f"{_CONFIG}.{key}", message, "Check it by loading it in your engine."))
        try:
            has_kv_cache = self.declared.has_kv_cache
        except ValidationError as error:
            first = error.errors()[0]
            return Problem(".".join([_CONFIG, *map(str, first["loc"])]), f"{first['msg']}.", REQUANTIZE)
        except ValueError as error:
            return Problem(_CONFIG, f"{error}.", REQUANTIZE)
        if not config.get("config_groups") and not has_kv_cache:
            return Problem(f"{_CONFIG}.config_groups", "It is missing.", REQUANTIZE)
        # Early releases wrote "frozen" for compressed weights too, so the status alone does not tell.
        if config.get("config_groups") and config.get("format", "dense") in ("dense", "fakequant"):
            fix = "Save with save_compressed=True."
            return Problem(f"{_CONFIG}.format", "It says that the weights are floats.", fix)
        return None

    def own_faults(self) -> Iterator[Problem]:
        return chain(_undeclared_layers(self), _cache_faults(self), _wrong_shapes(self))

    def loading_faults(self, engine: Engine) -> Iterator[Problem]:
        for problem in in_transformers.problems(engine, self.export, *self.declared_selection):
            yield Problem(engine.title, problem.message, f"Quantize it again: {problem.fix}")
        if not engine.reordered_groups:
            for name in self.declared.reordered_groups:
                message = f"{engine.title} refuses groups in activation order."
                fix = "Quantize it again with `actorder: weight`, or with none."
                yield Problem(f"{_CONFIG}.config_groups.{name}.weights.actorder", message, fix)


def _undeclared_layers(contents: Contents) -> Iterator[Problem]:
    for layer in contents.quantized:
        if not contents.declared.has_group_for(layer.name):
            yield Problem(layer.name, "It is quantized, but no group of the config targets it.", REQUANTIZE)
        elif name_of(layer.scheme) is None and contents.declared.lists_algorithms:
            yield Problem(layer.name, "Its group of the config is none that hyperquant writes.", REQUANTIZE)


def _cache_faults(contents: Contents) -> Iterator[Problem]:
    cache = contents.declared.kv_cache
    if cache and (cache.kind != "fp8_e4m3" or not cache.symmetric):
        yield Problem(f"{_CONFIG}.kv_cache_scheme", "Engines take only a symmetric FP8 cache.", REQUANTIZE)
    is_static = cache is not None and not cache.dynamic

    layers = contents.anatomy.with_keys_and_values(contents.anatomy.layers)
    keys = [layer for layer in layers if (layer.role, layer.projection) == ("attention", "k")]
    for layer in keys:
        for name in layout.cache_scale_names(layer):
            found = contents.export.tensors.get(name)
            if found is None and is_static:
                yield Problem(name, "This KV-cache scale is missing.", REQUANTIZE)
            elif found and cache is None:
                yield Problem(name, "The config has no kv_cache_scheme, so no engine uses this scale.", REQUANTIZE)
            elif found and cache and cache.per == "tensor" and found.elements != 1:
                yield Problem(name, f"It holds {found.elements} scales, but the config declares one.", REQUANTIZE)


def _wrong_shapes(contents: Contents) -> Iterator[Problem]:
    """transformers cuts the unpacked weights to the shape that this tensor holds."""
    from hyperquant.runtime.reader import read_tensors  # It imports torch, which a plan does without.

    shapes = {}
    for layer in contents.quantized:
        if layer.scheme and "weight_shape" in layer.tensors:
            shapes[f"{layer.name}.weight_shape"] = list(layer.shape)
    for name, value in read_tensors(contents.export, shapes).items():
        if value.tolist() != shapes[name]:
            yield Problem(name, f"It says {value.tolist()}, but the matrix is {shapes[name]}.", REQUANTIZE)
