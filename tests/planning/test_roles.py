"""Roles and first:N / last:N select the same kinds of layer in every family."""

from pathlib import Path

import pytest
from helpers import tensors_in
from plans import plan_of


def quantized_patterns(plan, source, *words):
    planned = plan("recipe=ptpc_fp8", "gpu=mi355x", f"model={source}", *words)
    assert planned["reasons"] == []
    return {row["pattern"].removeprefix("model.layers.*."): row["count"] for row in planned["layers"] if row["scheme"]}


ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}


@pytest.mark.parametrize(
    ("model_type", "role", "expected"),
    [
        ("llama", "attention", ATTENTION),
        ("phi3", "Attention", {"self_attn.qkv_proj", "self_attn.o_proj"}),
        ("phi3", "mlp", {"mlp.gate_up_proj", "mlp.down_proj"}),
        ("granitemoehybrid", "mixer", {"mamba.in_proj", "mamba.out_proj"}),
        ("granitemoehybrid", "shared_experts", {"shared_mlp.input_linear", "shared_mlp.output_linear"}),
        ("mixtral", "experts", {f"block_sparse_moe.experts.*.w{number}" for number in "123"}),
        ("qwen3_moe", "router", {"mlp.gate"}),
    ],
)
@pytest.mark.slow
def test_a_role_includes_its_layers_and_excludes_the_same(model_type, role, expected, model, plan):
    source = model(model_type)
    assert quantized_patterns(plan, source, f"recipe.include_layers=[{role}]").keys() == expected
    everything = quantized_patterns(plan, source).keys()
    assert quantized_patterns(plan, source, f"recipe.exclude_layers=[{role}]").keys() == everything - expected


@pytest.mark.parametrize(("word", "blocks"), [("first:1", {0}), ("last:2", {1, 2}), ("last:9", {0, 1, 2})])
@pytest.mark.parametrize("is_typed", [False, True])
def test_blocks_at_an_end(word, blocks, is_typed, model):
    Path("mine.yaml").write_text(f"scheme: ptpc_fp8\nlayers:\n  {word}: ptpc_int8\n")
    words = ["recipe=ptpc_fp8", f"recipe.layers={{{word}: ptpc_int8}}"] if is_typed else ["recipe=./mine.yaml"]
    schemes = plan_of(model(num_hidden_layers=3), *words).selection.schemes
    assert {layer.block for layer, scheme in schemes.items() if scheme == "ptpc_int8"} == blocks


def test_a_role_that_the_model_lacks_is_no_mistake_but_a_misspelt_one_is(model, plan):
    Path("any.yaml").write_text(
        f"model: {model()}\nscheme: ptpc_fp8\nexclude_layers: [mixer]\nlayers: {{experts: mxfp4}}"
    )
    planned = plan("recipe=./any.yaml", "gpu=mi355x")
    assert (planned["code"], planned["warnings"]) == (0, [])
    planned = plan("recipe=./any.yaml", "gpu=mi355x", "recipe.include_layers=[mlp,atention]")
    assert "the role attention" in planned["reasons"][0]["fix"]


def test_an_override_reaches_beyond_what_is_included(model, plan):
    planned = plan("recipe=mxfp4_moe", "gpu=mi355x", f"model={model('mixtral')}", "recipe.layers={attention: ptpc_fp8}")
    schemes = {row["pattern"].split(".")[-2]: row["scheme"] for row in planned["layers"] if row["scheme"]}
    assert schemes == {"self_attn": "ptpc_fp8", "*": "mxfp4"}


def test_mxfp4_moe_is_refused_for_a_dense_model_and_names_mxfp4(model, plan):
    planned = plan("recipe=mxfp4_moe", "gpu=mi355x", f"model={model()}")
    assert planned["code"] == 2
    assert [reason["fix"] for reason in planned["reasons"]] == ["To quantize all of its layers, use recipe=mxfp4."]


def test_mxfp4_moe_packs_the_routed_experts_and_nothing_else(quantized):
    tensors = tensors_in(quantized("granitemoehybrid", recipe="mxfp4_moe").model_path)
    scales = [name for name in tensors if name.endswith("weight_scale")]
    assert len(scales) == 2 * 4 * 3
    assert all(".experts." in name for name in scales)
