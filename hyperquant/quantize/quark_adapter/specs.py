"""Quark's description of each scheme, and the `quantization_config` that engines read."""

from dataclasses import asdict, replace
from typing import Any

from quark.torch import LLMTemplate
from quark.torch.export.config.config import JsonExporterConfig
from quark.torch.quantization.config.config import (
    FP8E4M3PerTensorSpec,
    Int8PerChannelSpec,
    QConfig,
    QLayerConfig,
)

from hyperquant.planning.plan import Plan


def scheme_config(scheme: str) -> Any:
    """A QConfig that gives the scheme to every layer."""
    if scheme == "ptpc_int8":
        return QConfig(global_quant_config=QLayerConfig(weight=_int8(0, False), input_tensors=_int8(1, True)))
    return LLMTemplate("any", kv_layers_name=[]).get_config(scheme, exclude_layers=[])


def layer_config(scheme: str) -> Any:
    return scheme_config(scheme).global_quant_config


def attention_spec() -> Any:
    """The one format in which engines hold keys, values, queries and probabilities."""
    return FP8E4M3PerTensorSpec(observer_method="min_max", is_dynamic=False).to_quantization_spec()


def quantization_config(plan: Plan, algorithms: list[Any]) -> dict[str, Any]:
    recipe, selection = plan.recipe, plan.selection
    assert recipe.scheme is not None

    def with_output(scheme: str) -> Any:
        return replace(layer_config(scheme), output_tensors=attention_spec())

    # Engines take the first entry that matches, so exact names come before patterns. vLLM accepts
    # a scale for queries only under the key "*q_proj".
    special = {
        layer.name: with_output(scheme) if layer in selection.kv_layers else layer_config(scheme)
        for layer, scheme in selection.schemes.items()
        if scheme != recipe.scheme and layer not in selection.q_layers
    }
    cached = {f"*{layer.leaf}": with_output(recipe.scheme) for layer in selection.kv_layers}
    queries = {f"*{q.leaf}": with_output(selection.schemes[q]) for q in selection.q_layers if q in selection.schemes}
    excluded = [layer.name for layer in plan.anatomy.layers if layer not in selection.schemes]
    config = QConfig(
        global_quant_config=layer_config(recipe.scheme),
        layer_quant_config=special | {fused: special[name] for name, fused in _fused_names(special)} | cached | queries,
        kv_cache_quant_config=cached,
        softmax_quant_spec=attention_spec() if selection.q_layers else None,
        exclude=excluded + [fused for _, fused in _fused_names(excluded)],
        algo_config=algorithms or None,
    )
    export = JsonExporterConfig(kv_cache_group=list(cached), min_kv_scale=recipe.min_kv_scale, pack_method="reorder")
    return {**config.to_dict(), "export": asdict(export)}


def _fused_names(names: Any) -> list[tuple[str, str]]:
    """SGLang looks most models' q, k and v up under the name of its fused layer."""
    return [(name, name.removesuffix("v_proj") + "qkv_proj") for name in names if name.endswith(".v_proj")]


def _int8(axis: int, dynamic: bool) -> Any:
    spec = Int8PerChannelSpec(
        ch_axis=axis, is_dynamic=dynamic, symmetric=True, scale_type="float", round_method="half_even"
    )
    return spec.to_quantization_spec()
