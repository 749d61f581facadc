"""Writes a compressed-tensors checkpoint, with each layer under the names that its loaders look up."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.formats.compressed_tensors.contents import EVERY_LAYER, METHOD, Contents
from hyperquant.formats.compressed_tensors.layout import cache_scale_names, stored_tensors
from hyperquant.formats.shards import SchemeExporter
from hyperquant.model import names
from hyperquant.model.engine_names import EngineNames, excluded_names, global_scheme, in_every_engine
from hyperquant.model.expansion.compressed_groups import cache_arguments, group_for, is_in_words
from hyperquant.model.layer import Layer
from hyperquant.model.storage import scale_suffix_in
from hyperquant.planning.plan import Plan
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quantized import QuantizedPiece
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.dequantize import in_words, nibbles

_OFFSET = 8
"""What is added to a signed 4-bit integer, and to a zero point, to store it."""


class CompressedExporter(SchemeExporter):
    contents_type = Contents

    def tensors_of(self, piece: QuantizedPiece) -> Values:
        tensors = dict(piece.unquantized)
        for quantized in piece.layers:
            layer = quantized.layer
            stored = repack(catalog.schemes()[quantized.scheme], quantized.tensors, layer.rows, layer.columns)
            tensors |= {f"{layer.name}.{suffix}": value for suffix, value in stored.items()}
        for layer in self.plan.selection.kv_layers:
            scale = piece.attention_scales.get(f"{layer.name}.output_scale")
            if scale is None:
                continue
            # The executor gives keys and values one scale, and some blocks have no projection for values.
            for name in cache_scale_names(layer):
                tensors[name] = scale.reshape(1).clone()
        return tensors

    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        plan, skeleton = self.plan, executor.skeleton
        engines = in_every_engine(plan.source, plan.loader)
        main = global_scheme(engines, plan.selection.stored, str(plan.recipe.scheme))
        layers_in: dict[str, list[Layer]] = {main: []}
        for layer, scheme in plan.selection.stored.items():
            layers_in.setdefault(scheme, []).append(layer)

        groups = {}
        for number, (scheme, layers) in enumerate(layers_in.items()):
            targets = [EVERY_LAYER] if scheme == main else _targets(layers, engines, skeleton)
            groups[f"group_{number}"] = group_for(catalog.schemes()[scheme], targets)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": _ignored(plan, engines, skeleton),
            "kv_cache_scheme": cache_arguments() if plan.selection.kv_layers else None,
            "applied_algorithms": [config.name for config in self.algorithm_configs(executor)],
        }


def repack(scheme: Scheme, tensors: Values, rows: int, columns: int) -> Values:
    """Returns a layer's tensors as layout.py lists them, given them as the executor returns them.

    No value is rounded again. Only NVFP4's second scales change, since this format stores their reciprocals.
    """
    codes, scales = tensors["weight"], tensors[str(scale_suffix_in(tensors))]
    stored = tensors | {"weight_scale": scales.T if scheme.has_integer_groups else scales}
    if is_in_words(scheme):
        stored |= {"weight_packed": _words(scheme, codes), "weight_shape": torch.tensor([rows, columns])}
    elif scheme.weights == "fp4":
        stored["weight_packed"] = codes
    if scheme.weights == "uint4":
        # Each word holds the zero points of eight rows.
        zero_points = _unsigned(scheme, tensors["weight_zero_point"]).reshape(rows, -1)
        stored["weight_zero_point"] = in_words(zero_points.T, "order").T
    if scheme.two_stage:
        for operand in ("weight", "input"):
            stored[f"{operand}_global_scale"] = (1 / tensors[f"{operand}_scale_2"].double()).float()
    headers = stored_tensors(scheme, rows, columns, "F32")
    return {suffix: stored[suffix].reshape(header.shape) for suffix, header in headers.items()}


def _words(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    if scheme.weights != "int8":
        return in_words(_unsigned(scheme, codes), "order")
    by_rows = codes.T if scheme.has_integer_groups else codes
    # Turning the sign bit over adds 128.
    return (by_rows.contiguous().view(torch.uint8) ^ 128).view(torch.int32)


def _unsigned(scheme: Scheme, words: torch.Tensor) -> torch.Tensor:
    """The integers in Quark's words, from 0 to 15, with a row for each of the layer's outputs."""
    values = nibbles(words, "reorder")
    if scheme.weights == "int4":
        # In two's complement, this adds the offset.
        values ^= _OFFSET
    return values.T if scheme.per == "group" else values


def _targets(layers: list[Layer], engines: list[EngineNames], skeleton: Skeleton) -> list[str]:
    found = []
    for layer in layers:
        if layer.expert:
            continue
        found += [layer.name, skeleton.path(layer)]
        for engine_names in engines:
            found += engine_names.override_names(layer)
            if fused_name := engine_names.fused_name(layer):
                found.append(fused_name)
    return list(dict.fromkeys(found + _experts_among(layers, engines)))


def _ignored(plan: Plan, engines: list[EngineNames], skeleton: Skeleton) -> list[str]:
    unquantized = [layer for layer in plan.anatomy.layers if layer not in plan.selection.stored]
    single = [layer for layer in unquantized if not layer.expert]
    found = excluded_names(single, engines, plan.selection.stored)
    # transformers has its own names for some layers, and splits others.
    quantized = set(map(skeleton.path, plan.selection.stored))
    for path, module in skeleton.model.named_modules():
        if isinstance(module, nn.Linear) and path not in quantized and not names.expert_in(path):
            found.append(path)
    found += _experts_among(unquantized, engines)
    return list(dict.fromkeys(found))


def _experts_among(layers: Iterable[Layer], engines: list[EngineNames]) -> list[str]:
    """A block's experts share one scheme, so a few entries stand for its thousands of layers."""
    leaves_by_module: dict[str, set[str]] = defaultdict(set)
    for layer in layers:
        if not layer.expert or layer.leaf in leaves_by_module[layer.expert.module]:
            continue
        leaves_by_module[layer.expert.module].add(layer.leaf)
        for engine_names in engines:
            leaves_by_module[engine_names.name_of(layer)].add(layer.leaf)

    entries = []
    for module, leaves in leaves_by_module.items():
        if len(leaves) == 2:
            # Where experts have no gate, vLLM still looks up a third layer, under this name.
            leaves.add("None")
        leaves.update(names.usual_leaf("experts", projection) for projection in ("gate", "up", "down"))
        # transformers would try to quantize an expert's activation function too.
        entries.append(rf"re:{re.escape(module)}\.\d+\.(?!act)\w+$")
        # Engines look up the first expert's layers, and translate its name into theirs more surely than a pattern.
        entries += [f"{module}.0.{leaf}" for leaf in sorted(leaves)]
    return entries


EXPORTER = CompressedExporter
