"""What plans and exports hold for the families that are stored or built in a way of their own."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from family_runs import verdict_on
from helpers import config_of, edit_json, edit_tensors, tensors_in, text_of
from plans import exporter_for
from tiny_families import VARIANTS, save_family

pytestmark = pytest.mark.slow
FP8 = torch.float8_e4m3fn


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def make(case):
        name, changes = VARIANTS.get(case, (case, {}))
        return save_family(tmp_path_factory.mktemp(name), name, **changes)

    return make


def assert_rounded_from(export, layer, weights):
    decoded = export[f"{layer}.weight"].float() * export[f"{layer}.weight_scale"].float().view(-1, 1)
    torch.testing.assert_close(decoded, weights.float(), rtol=0.07, atol=1e-3)


def test_gpt_oss_experts_keep_gate_and_up_in_one_layer_with_its_bias(family, quantized):
    source = tensors_in(family("gpt_oss"))
    export = tensors_in(quantized(family("gpt_oss"), recipe="ptpc_fp8").model_path)
    experts = "model.layers.1.mlp.experts"
    for leaf in ("gate_up_proj", "down_proj"):
        assert_rounded_from(export, f"{experts}.2.{leaf}", source[f"{experts}.{leaf}"][2].T)
        assert torch.equal(export[f"{experts}.2.{leaf}.bias"], source[f"{experts}.{leaf}_bias"][2])
        assert f"{experts}.{leaf}_bias" not in export


def test_llama4_experts_are_transposed_and_split(family, quantized):
    experts = "language_model.model.layers.1.feed_forward.experts"
    gate, up = tensors_in(family("llama4"))[f"{experts}.gate_up_proj"][3].T.chunk(2)
    export = tensors_in(quantized(family("llama4"), recipe="ptpc_fp8").model_path)
    assert_rounded_from(export, f"{experts}.3.gate_proj", gate)
    assert_rounded_from(export, f"{experts}.3.up_proj", up)


def test_excluded_experts_keep_their_stacked_weights_and_biases(family, quantized):
    words = ["recipe.exclude_layers=[*mlp]", "engine=transformers"]
    export = tensors_in(quantized(family("gpt_oss"), *words, recipe="ptpc_fp8").model_path)
    source = tensors_in(family("gpt_oss"))
    stacks = {name for name in source if ".experts." in name}
    assert {name for name in export if ".experts." in name} == stacks
    assert all(torch.equal(export[name], source[name]) for name in stacks)


def test_transposed_experts_of_an_unknown_family_are_refused(family, tmp_path):
    source = shutil.copytree(family("gpt_oss"), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(model_type="new_oss"))
    assert "cannot split" in text_of(verdict_on(source).mistakes)


def test_the_indexers_16_bit_layers_are_never_quantized(family):
    selected = {layer.leaf for layer in verdict_on(family("glm_moe_dsa")).plan.selection.schemes}
    assert selected & {"wq_b", "wk", "weights_proj"} == {"wq_b"}
    asked = verdict_on(family("glm_moe_dsa"), "recipe.layers={*weights_proj:ptpc_fp8}")
    assert "is never quantized" in text_of(asked.mistakes)


def test_a_search_leaves_the_indexer_as_it_is(family):
    plan = verdict_on(family("glm_moe_dsa"), recipe="auto").plan
    assert not any(".indexer." in layer.name for layer in plan.selection.schemes)


@pytest.mark.parametrize(
    ("recipe", "has_mamba"), [("ptpc_fp8", False), ("auto", False), ("nf4", True), ("gguf_q8_0", True)]
)
def test_jambas_mamba_layers_stay_only_in_the_format_that_vllm_reads(recipe, has_mamba, family):
    verdict = verdict_on(family("jamba"), "recipe.exclude_layers=[experts]", recipe=recipe)
    assert verdict.reasons == []
    assert any(layer.role == "mixer" for layer in verdict.plan.selection.schemes) == has_mamba


@pytest.mark.parametrize(("name", "leaf"), [("jamba", "in_proj"), ("deepseek_v32", "wk")])
def test_ggufs_size_counts_the_layers_that_other_engines_keep_in_16_bits(name, leaf, family):
    plan = verdict_on(family(name), recipe="gguf_q8_0").plan
    assert {kind for layer, kind in plan.format_rules.stored_schemes(plan).items() if layer.leaf == leaf} == {"Q8_0"}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("deepseek_v3", "model.layers.2"),
        ("glm4_moe_lite", "re:model[.]decoder[.]"),
        ("glm_moe_dsa", "model.layers.3.mlp.experts.0.down_proj"),
    ],
)
def test_the_prediction_block_is_excluded_as_sglangs_class_for_it_wants(name, entry, family, tmp_path):
    exporter_for(verdict_on(family(name)).plan).write([], tmp_path / "export")
    assert entry in config_of(tmp_path / "export")["quantization_config"]["exclude"]


@pytest.mark.parametrize(("name", "reason"), [("gpt_neox", "q, k and v together")])
def test_kv_scales_that_the_engine_cannot_read_are_left_out_with_a_warning(name, reason, family):
    verdict = verdict_on(family(name), "recipe.scheme=ptpc_fp8", recipe="fp8")
    assert verdict.reasons == []
    assert (verdict.plan.recipe.kv_cache, verdict.plan.selection.kv_layers) == (None, ())
    assert reason in text_of(verdict.warnings)


def test_an_engine_that_reads_any_scale_keeps_those_of_latent_attention(family):
    verdict = verdict_on(family("deepseek_v3"), "engine=transformers", recipe="fp8")
    assert {layer.leaf for layer in verdict.plan.selection.kv_layers} == {"kv_b_proj"}


def test_phi3s_kv_scales_have_the_engines_names_and_the_range_of_keys_and_values(family, quantized, tmp_path, cli):
    attention = "model.layers.0.self_attn"
    loud = shutil.copytree(family("phi3"), tmp_path / "loud")
    edit_tensors(loud, lambda tensors: tensors[f"{attention}.qkv_proj.weight"][:128].mul_(8))
    export = Path(quantized(loud).model_path)
    tensors = tensors_in(export)
    usual = tensors_in(quantized(family("phi3")).model_path)
    assert f"{attention}.qkv_proj.output_scale" not in tensors
    for leaf in ("k_proj", "v_proj"):
        assert tensors[f"{attention}.{leaf}.output_scale"] == usual[f"{attention}.{leaf}.output_scale"]

    damaged = shutil.copytree(export, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors.pop(f"{attention}.v_proj.output_scale"))
    assert "v_proj.output_scale" in cli("verify", damaged, "--json").out


def test_gemma4s_blocks_that_share_a_cache_have_no_scales_and_keep_their_unused_layers(family, quantized):
    export = tensors_in(quantized(family("gemma4")).model_path)
    blocks = "model.language_model.layers"
    assert {name.split(".")[3] for name in export if name.endswith("output_scale")} == {"0", "1"}
    assert export[f"{blocks}.3.self_attn.q_proj.weight"].dtype == FP8
    assert export[f"{blocks}.3.self_attn.k_proj.weight"].dtype == torch.bfloat16


def test_a_key_projection_that_gives_the_values_too_has_a_scale_for_both(family, quantized, tmp_path):
    attention = "model.language_model.layers.1.self_attn"
    source = shutil.copytree(family("gemma4 with experts"), tmp_path / "quiet_keys")
    edit_tensors(source, lambda tensors: tensors[f"{attention}.k_norm.weight"].mul_(0.01))
    export = quantized(source).model_path
    # The values are normalised, so the largest is above 1.
    assert tensors_in(export)[f"{attention}.k_proj.output_scale"] * 448 > 1
    assert "model.embed_vision.embedding_projection" in config_of(export)["quantization_config"]["exclude"]


def test_deepseek_v4_runs_in_bf16(family, quantized):
    assert 0 < quantized(family("deepseek_v4"), recipe="ptpc_fp8").fidelity.kl < 0.05


def test_rotation_is_refused_where_the_layers_that_bring_in_images_are_unknown(family, tmp_path):
    source = shutil.copytree(family("idefics3"), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(model_type="aya_vision"))
    assert "feed it images" in text_of(verdict_on(source, "recipe.algorithm=rotation").mistakes)
    verdict = verdict_on(source, "recipe.algorithm=balance")
    assert verdict.reasons == []
    assert "no engine was checked" in text_of(verdict.warnings)


@pytest.mark.parametrize(("name", "has_head"), [("deepseek_v3", True), ("qwen3_next", True), ("deepseek_v2", False)])
def test_rotation_warns_of_a_head_for_multi_token_prediction(name, has_head, family):
    warnings = verdict_on(family(name), "recipe.algorithm=rotation").warnings
    assert ("multi-token prediction" in text_of(warnings)) == has_head


def test_a_model_with_no_family_is_told_that_no_engine_was_checked(model):
    verdict = verdict_on(model("olmo"))
    assert verdict.reasons == []
    assert "guessed from their names, and no engine was checked" in text_of(verdict.warnings)
