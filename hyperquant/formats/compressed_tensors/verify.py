"""Checks a compressed-tensors checkpoint, whoever made it, against its own config, its source and an engine."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pydantic import ValidationError

from hyperquant.config.catalog import Engine, Gpu, name_of
from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.report import check_report, declared_selection, verify_contents
from hyperquant.formats.compressed_tensors import in_transformers
from hyperquant.formats.compressed_tensors.declaration import CompressedConfig, is_declared
from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.findings import REQUANTIZE, CheckReport, Verification
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.runtime.reader import read_tensors

if TYPE_CHECKING:
    from hyperquant.formats.scheme_decoder import SchemeDecoder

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
        if self.their_algorithms is None:
            return CompressedConfig(config, _ANY_ALGORITHM)
        return CompressedConfig(config, self.their_algorithms)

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

    def decoder(self) -> "SchemeDecoder":
        from hyperquant.formats.compressed_tensors.decoder import CompressedDecoder

        return CompressedDecoder(self.declared)


def verify(contents: Contents, device: torch.device | None = None) -> Verification:
    """Returns the faults that the shared checks find, and the `own_faults`."""
    return verify_contents(contents, own_faults(contents), device)


def own_faults(contents: Contents) -> list[Problem]:
    """Returns the faults in what only this format stores."""
    return [*_undeclared_layers(contents), *_cache_faults(contents), *_wrong_shapes(contents)]


def check_checkpoint(
    folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None
) -> CheckReport | None:
    """For `hyperquant verify`. Returns None if the folder is in another format.

    Raises RequestError if it uses a part of this format that cannot be checked.
    """
    export, damage = survey(folder)
    contents = _contents_of(export, source)
    if contents is None:
        return None
    fault = _config_fault(contents)
    if fault:
        return CheckReport(False, (fault,), ("anything else",), 0)

    faults = [*damage, *verify(contents).faults]
    for problem in in_transformers.problems(engine, export, *declared_selection(contents)):
        faults.append(Problem(engine.title, problem.message, f"Quantize it again: {problem.fix}"))
    if not engine.reordered_groups:
        for name in contents.declared.reordered_groups:
            message = f"{engine.title} refuses groups in activation order."
            fix = "Quantize it again with `actorder: weight`, or with none."
            faults.append(Problem(f"{_CONFIG}.config_groups.{name}.weights.actorder", message, fix))
    report = check_report(contents, faults, engine, tp, gpu)
    if source and not contents.declared.lists_algorithms and contents.their_algorithms is None:
        skipped = "that each weight is within rounding of the source's, since nothing says which algorithms moved them"
        return replace(report, not_checked=(skipped, *report.not_checked))
    return report


def contents_to_run(export: Checkpoint, source: Checkpoint) -> Contents | None:
    """For `hyperquant evaluate`. Returns None if the checkpoint is in another format."""
    contents = _contents_of(export, source)
    fault = contents and _config_fault(contents)
    if fault:
        raise RequestError(fault)
    return contents


def _contents_of(export: Checkpoint, source: Checkpoint | None) -> Contents | None:
    if not is_declared(export):
        return None
    config = export.config["quantization_config"]
    for key, feature in {"transform_config": "transforms", "sparsity_config": "sparsity"}.items():
        if config.get(key):
            message = f"hyperquant cannot read a checkpoint with compressed-tensors' {feature}."
            raise RequestError(Problem(f"{_CONFIG}.{key}", message, "Check it by loading it in your engine."))
    return Contents(export, source)


def _config_fault(contents: Contents) -> Problem | None:
    try:
        config = contents.declared.config
    except ValidationError as error:
        first = error.errors()[0]
        return Problem(".".join([_CONFIG, *map(str, first["loc"])]), f"{first['msg']}.", REQUANTIZE)
    except ValueError as error:
        return Problem(_CONFIG, f"{error}.", REQUANTIZE)
    if not config.get("config_groups") and not config.get("kv_cache_scheme"):
        return Problem(f"{_CONFIG}.config_groups", "It is missing.", REQUANTIZE)
    # Early releases wrote "frozen" for compressed weights too, so the status alone does not tell.
    if config.get("config_groups") and config.get("format", "dense") in ("dense", "fakequant"):
        return Problem(f"{_CONFIG}.format", "It says that the weights are floats.", "Save with save_compressed=True.")
    return None


def _undeclared_layers(contents: Contents) -> Iterator[Problem]:
    for layer in contents.quantized:
        if not contents.declared.has_group_for(layer.name):
            yield Problem(layer.name, "It is quantized, but no group of the config targets it.", REQUANTIZE)
        elif name_of(layer.scheme) is None and contents.declared.lists_algorithms:
            yield Problem(layer.name, "Its group of the config is none that hyperquant writes.", REQUANTIZE)


def _cache_faults(contents: Contents) -> Iterator[Problem]:
    declared = contents.declared
    cache = declared.kv_cache
    if cache and (cache.kind != "fp8_e4m3" or not cache.symmetric):
        yield Problem(f"{_CONFIG}.kv_cache_scheme", "Engines take only a symmetric FP8 cache.", REQUANTIZE)
    is_static = cache is not None and not cache.dynamic

    keys = []
    for layer in contents.anatomy.layers:
        for piece in (layer, *contents.anatomy.keys_and_values_in(layer)):
            if (piece.role, piece.projection) == ("attention", "k"):
                keys.append(piece)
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
    export = contents.export
    present = {file for file in export.weight_files if export.path(file).is_file()}
    shapes = {}
    for layer in contents.quantized:
        header = layer.tensors.get("weight_shape")
        if layer.scheme and header and header.file in present:
            shapes[f"{layer.name}.weight_shape"] = list(layer.shape)
    for name, value in read_tensors(export, shapes).items():
        if value.tolist() != shapes[name]:
            yield Problem(name, f"It says {value.tolist()}, but the matrix is {shapes[name]}.", REQUANTIZE)
