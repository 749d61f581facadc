"""What the shared checks and the decoder ask of a compressed-tensors checkpoint, and the faults that only it has."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import torch
from pydantic import ValidationError

from hyperquant.config.catalog import Engine, name_of
from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.compressed_tensors import in_transformers
from hyperquant.formats.compressed_tensors.declaration import CompressedConfig
from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import Values, read_tensors

_CONFIG = "config.json: quantization_config"
_THEIR_RECIPE = "recipe.yaml"
# llm-compressor saves its recipe beside the weights. These are its steps, each as Quark's closest algorithm.
_MODIFIERS = {"Quantization": None, "GPTQ": "gptq", "AutoRound": "gptq", "AWQ": "awq", "SmoothQuant": "smooth"}
_ANY_ALGORITHM = {"smooth", "gptq"}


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
            config = self.declared.config
        except ValidationError as error:
            first = error.errors()[0]
            return Problem(".".join([_CONFIG, *map(str, first["loc"])]), f"{first['msg']}.", REQUANTIZE)
        except ValueError as error:
            return Problem(_CONFIG, f"{error}.", REQUANTIZE)
        if not config.get("config_groups") and not config.get("kv_cache_scheme"):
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

    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        inverse = _single(values, f"{layer.name}.input_global_scale")
        return _single(values, f"{layer.name}.input_scale") if inverse is None else 1 / inverse

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        if layer.projection not in ("k", "v"):
            return None
        of_keys, of_values = cache_scale_names(layer)
        return _single(values, of_keys if layer.projection == "k" else of_values)


def _single(values: Values, name: str) -> torch.Tensor | None:
    """Without its axis, a scale in FP32 leaves the activations in their own type."""
    return values[name].squeeze() if name in values else None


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
        for name in cache_scale_names(layer):
            found = contents.export.tensors.get(name)
            if found is None and is_static:
                yield Problem(name, "This KV-cache scale is missing.", REQUANTIZE)
            elif found and cache is None:
                yield Problem(name, "The config has no kv_cache_scheme, so no engine uses this scale.", REQUANTIZE)
            elif found and cache and cache.per == "tensor" and found.elements != 1:
                yield Problem(name, f"It holds {found.elements} scales, but the config declares one.", REQUANTIZE)


def _wrong_shapes(contents: Contents) -> Iterator[Problem]:
    """transformers cuts the unpacked weights to the shape that this tensor holds."""
    shapes = {}
    for layer in contents.quantized:
        if layer.scheme and "weight_shape" in layer.tensors:
            shapes[f"{layer.name}.weight_shape"] = list(layer.shape)
    for name, value in read_tensors(contents.export, shapes).items():
        if value.tolist() != shapes[name]:
            yield Problem(name, f"It says {value.tolist()}, but the matrix is {shapes[name]}.", REQUANTIZE)
