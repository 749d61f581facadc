"""Quark's description of each scheme and algorithm, and the `quantization_config` that engines read."""

from dataclasses import asdict, replace
from functools import cache
from typing import Any

from quark.torch import LLMTemplate
from quark.torch.export.config.config import JsonExporterConfig
from quark.torch.quantization.config import config as quark
from quark.torch.quantization.config.config import (
    FP8E4M3PerTensorSpec,
    Int8PerChannelSpec,
    QConfig,
    QLayerConfig,
)

from hyperquant.config import catalog
from hyperquant.model.engine_names import (
    excluded_names,
    in_every_engine,
    module_of,
)
from hyperquant.model.layer import Layer
from hyperquant.model.names import name_when_fused
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import main_scheme
from hyperquant.quantize.quark_adapter import fp8_groups

# The name of the list of blocks in what Quark's processors take for the model.
_BLOCKS = "layers"
_INTEGERS = {"symmetric": True, "scale_type": "float", "round_method": "half_even"}


def scheme_config(scheme: str) -> Any:
    """A QConfig that gives the scheme to every layer."""
    facts = catalog.schemes()[scheme]
    if facts.has_fp8_groups:
        return QConfig(global_quant_config=fp8_groups.layer_config(facts))
    if scheme in LLMTemplate.get_supported_schemes():
        return LLMTemplate("any", kv_layers_name=[]).get_config(scheme, exclude_layers=[])

    # Quark has no name for the others, whose activations are rounded by token or not at all.
    inputs = _by_channel(facts.activations, axis=1, dynamic=True) if facts.activations else None
    if not facts.has_integer_groups:
        weights = _by_channel(facts.weights, axis=0, dynamic=False)
    else:
        kind = quark.Int8PerGroupSpec if facts.weights == "int8" else quark.Int4PerGroupSpec
        weights = kind(ch_axis=-1, is_dynamic=False, group_size=facts.group_size, **_INTEGERS).to_quantization_spec()
    return QConfig(global_quant_config=QLayerConfig(weight=weights, input_tensors=inputs))


@cache
def layer_config(scheme: str) -> Any:
    """Quark's config for one layer in this scheme. It is shared, so it must not be changed."""
    return scheme_config(scheme).global_quant_config


def attention_spec() -> Any:
    """The one format in which engines hold keys, values, queries and probabilities."""
    return FP8E4M3PerTensorSpec(observer_method="min_max", is_dynamic=False).to_quantization_spec()


def quantization_config(plan: Plan, algorithm_configs: list[Any]) -> dict[str, Any]:
    """The `quantization_config` in config.json of the plan's export."""
    recipe = plan.recipe
    selection = plan.selection
    assert recipe.scheme is not None
    main = main_scheme(plan.source, selection, recipe.scheme, plan.loader)

    leaves = {layer.leaf for layer in plan.condensed.anatomy.layers}
    cached = {_pattern_among(leaves, layer): _with_output(main) for layer in selection.kv_layers}
    # Engines take the first entry that matches, so exact names come before patterns.
    overrides = _named_overrides(plan, main) | cached
    # vLLM accepts a scale for queries only under a pattern.
    for layer in selection.q_layers:
        if layer in selection.stored:
            overrides[_pattern_among(leaves, layer)] = _with_output(selection.stored[layer])

    config = QConfig(
        global_quant_config=layer_config(main),
        layer_quant_config=overrides,
        kv_cache_quant_config=cached,
        softmax_quant_spec=attention_spec() if selection.q_layers else None,
        exclude=_excluded_names(plan),
        algo_config=algorithm_configs or None,
    )
    export = JsonExporterConfig(kv_cache_group=list(cached), min_kv_scale=recipe.min_kv_scale, pack_method="reorder")
    declared = {**config.to_dict(), "export": asdict(export)}
    if catalog.engine(plan.request.engine).fp8_groups.mxfp8_as_blocks:
        fp8_groups.declare_mxfp8_as_blocks(declared)
    return declared


def _pattern_among(leaves: set[str], layer: Layer) -> str:
    """Quark's own patterns have no dot, with which that of v_proj would match qkv_proj too."""
    if any(leaf.endswith(layer.leaf) for leaf in leaves - {layer.leaf}):
        return f"*.{layer.leaf}"
    return f"*{layer.leaf}"


def _named_overrides(plan: Plan, main: str) -> dict[str, Any]:
    """The config of each layer whose scheme is not the main one, under its own name and under the engines'."""
    selection = plan.selection
    engines = in_every_engine(plan.source, plan.loader)
    kv_layers = set(selection.kv_layers)
    q_layers = set(selection.q_layers)
    own = {}
    fused = {}
    in_engines = {}
    for layer, scheme in selection.stored.items():
        if scheme == main or layer in q_layers:
            continue
        own[layer.name] = layer_config(scheme)
        if layer in kv_layers:
            own[layer.name] = _with_output(scheme)
        # SGLang looks most models' q, k and v up under the name of its fused layer.
        fused_name = name_when_fused(layer)
        if fused_name:
            fused[fused_name] = own[layer.name]
        for engine_names in engines:
            for name in engine_names.override_names(layer):
                if name != module_of(layer):
                    in_engines[name] = own[layer.name]

    overrides = own | fused
    for name, config in in_engines.items():
        overrides.setdefault(name, config)
    return overrides


def _excluded_names(plan: Plan) -> list[str]:
    unquantized = [layer for layer in plan.anatomy.layers if layer not in plan.selection.stored]
    return list(
        dict.fromkeys(excluded_names(unquantized, in_every_engine(plan.source, plan.loader), plan.selection.stored))
    )


def _with_output(scheme: str) -> Any:
    return replace(layer_config(scheme), output_tensors=attention_spec())


def _by_channel(kind: str, axis: int, dynamic: bool) -> Any:
    if kind == "int8":
        return Int8PerChannelSpec(ch_axis=axis, is_dynamic=dynamic, **_INTEGERS).to_quantization_spec()
    return quark.FP8E4M3PerChannelSpec(ch_axis=axis, is_dynamic=dynamic).to_quantization_spec()


def rotation(size: int) -> Any:
    nowhere: dict[str, list[Any]] = {"first_layer": [], "middle_layers": [], "last_layer": []}
    return quark.RotationConfig(scaling_layers=nowhere, rotation_size=size)


def online_rotation(size: int, layers: list[str]) -> Any:
    """The one config that names its layers. Quark's importer rotates their inputs."""
    nowhere: dict[str, list[Any]] = {"first_layer": [], "middle_layers": [], "last_layer": []}
    online = quark.OnlineRotationConfig(shared_parallel=False, online_rotation_layers=layers)
    return quark.RotationConfig(
        scaling_layers=nowhere, rotation_size=size, r1=True, online_r1_rotation=True, r2=False, online_config=online
    )


def smoothquant(alpha: float) -> Any:
    return quark.SmoothQuantConfig(model_decoder_layers=_BLOCKS, scaling_layers=[], alpha=alpha)


def autosmoothquant() -> Any:
    return quark.AutoSmoothQuantConfig(model_decoder_layers=_BLOCKS, scaling_layers=[])


def awq() -> Any:
    return quark.AWQConfig(model_decoder_layers=_BLOCKS, scaling_layers=[])


def gptq(damping: float) -> Any:
    return quark.GPTQConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[], damp_percent=damping)


def gptaq() -> Any:
    return quark.GPTAQConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[])


def qronos() -> Any:
    return quark.QronosConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[])
