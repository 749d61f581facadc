"""Writes the `quantization_config` of a plan's export, with each layer under the names that its loaders look up."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from hyperquant.config import catalog
from hyperquant.formats.compressed_tensors.declaration import EVERY_LAYER, METHOD
from hyperquant.model import names
from hyperquant.model.engine_names import (
    EngineNames,
    excluded_names,
    global_scheme,
    in_every_engine,
)
from hyperquant.model.expansion.compressed_groups import cache_arguments, group_for, stored_format
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.runtime.skeleton import Skeleton


def quantization_config(plan: Plan, algorithms: list[str], skeleton: Skeleton) -> dict[str, Any]:
    """Returns what goes under that key in config.json. `algorithms` are listed for `hyperquant verify`."""
    schemes = plan.selection.stored
    engines = in_every_engine(plan.source, plan.loader)
    main = global_scheme(engines, schemes, str(plan.recipe.scheme))
    overridden = defaultdict(list)
    for layer, scheme in schemes.items():
        if scheme != main:
            overridden[scheme].append(layer)

    targets = {main: [EVERY_LAYER]}
    for scheme, layers in overridden.items():
        targets[scheme] = _targets(layers, engines, skeleton)
    groups = {}
    formats = set()
    for number, name in enumerate(targets):
        groups[f"group_{number}"] = group_for(catalog.schemes()[name], targets[name])
        formats.add(stored_format(catalog.schemes()[name]))

    config = {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": "mixed-precision",
        "config_groups": groups,
        "ignore": _ignored(plan, engines, skeleton),
        "kv_cache_scheme": None,
        "applied_algorithms": algorithms,
    }
    if len(formats) == 1:
        config["format"] = formats.pop()
    if plan.selection.kv_layers:
        config["kv_cache_scheme"] = cache_arguments()
    return config


def _targets(layers: list[Layer], engines: list[EngineNames], skeleton: Skeleton) -> list[str]:
    found = []
    for layer in layers:
        if layer.expert:
            continue
        found += [layer.name, skeleton.path(layer)]
        for engine_names in engines:
            found += engine_names.override_names(layer)
            fused_name = engine_names.fused_name(layer)
            if fused_name:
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
        entries += _all_experts_in(module, leaves)
    return entries


def _all_experts_in(module: str, own_leaves: Iterable[str]) -> list[str]:
    """Engines look up the first expert's layers, and translate its name into theirs more surely than a pattern."""
    leaves = {*own_leaves}
    if len(leaves) == 2:
        # Where experts have no gate, vLLM still looks up a third layer, under this name.
        leaves.add("None")
    for projection in ("gate", "up", "down"):
        leaves.add(names.usual_leaf("experts", projection))
    # transformers would try to quantize an expert's activation function too.
    entries = [rf"re:{re.escape(module)}\.\d+\.(?!act)\w+$"]
    for leaf in sorted(leaves):
        entries.append(f"{module}.0.{leaf}")
    return entries
