"""Dense, MoE and hybrid models, and the names under which their exports are written."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from helpers import config_of, edit_tensors, tensors_in

from hyperquant.config import catalog
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import family_facts
from hyperquant.model.family import InEngine, families

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("model_type", tiny.ARCHITECTURES)
def test_every_matrix_is_quantized_but_the_embedding_head_and_routers(model_type, quantized):
    result = quantized(model_type)
    left = [n for n, t in tensors_in(result.model_path).items() if t.dim() > 1 and t.dtype != FP8]
    kept = ("embed_tokens.weight", "lm_head.weight", "router.layer.weight", ".gate.weight", "conv1d.weight")
    assert [name for name in left if not name.endswith(kept)] == []
    assert 0 < result.fidelity.kl < 0.05


@pytest.mark.parametrize("model_type", ["granitemoe", "granitemoehybrid"])
def test_granites_router_keeps_its_name_and_is_listed(model_type, quantized):
    export = quantized(model_type).model_path
    router = "model.layers.0.block_sparse_moe.router.layer"
    assert f"{router}.weight" in tensors_in(export)
    assert {router, "lm_head"} <= set(config_of(export)["quantization_config"]["exclude"])


def test_excluding_something_else_leaves_the_head_and_routers_excluded(quantized, model):
    export = tensors_in(
        quantized("mixtral", "recipe.exclude_layers=[*o_proj]", "recipe.layers={*:ptpc_fp8}").model_path
    )
    source = tensors_in(model("mixtral"))
    for name in ("lm_head", "model.layers.1.block_sparse_moe.gate", "model.layers.1.self_attn.o_proj"):
        assert torch.equal(export[f"{name}.weight"], source[f"{name}.weight"])


def test_a_tied_head_can_be_asked_for_and_leaves_the_embedding_alone(quantized, model):
    result = quantized("llama", "recipe.layers={lm_head:fp8}", "engine=transformers")
    export, embedding = tensors_in(result.model_path), "model.embed_tokens.weight"
    assert export["lm_head.weight"].dtype == FP8
    assert torch.equal(export[embedding], tensors_in(model("llama"))[embedding])
    assert config_of(result.model_path)["tie_word_embeddings"] is False
    assert quantized("llama").fidelity.kl < result.fidelity.kl < 0.05


def test_routers_can_be_asked_for(quantized):
    result = quantized("qwen3_moe", "recipe.layers={*mlp.gate:fp8}")
    assert tensors_in(result.model_path)["model.layers.0.mlp.gate.weight"].dtype == FP8


def test_excluded_experts_stay_in_the_sources_tensors(quantized, model):
    export = tensors_in(quantized("granitemoe", "recipe.exclude_layers=[*.0.block_sparse_moe]").model_path)
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert torch.equal(export[name], tensors_in(model("granitemoe"))[name])
    assert export["model.layers.1.block_sparse_moe.experts.3.up_proj.weight"].dtype == FP8


def test_excluded_attention_still_gets_its_kv_scales(quantized):
    export = tensors_in(quantized("llama", "recipe.exclude_layers=[*self_attn]").model_path)
    assert export["model.layers.0.self_attn.k_proj.weight"].dtype == torch.bfloat16
    assert "model.layers.0.self_attn.k_proj.output_scale" in export


def test_a_fully_excluded_block_still_passes_calibration_on(quantized):
    name = "model.layers.1.mlp.down_proj.input_scale"
    partly = quantized("llama", "recipe.exclude_layers=[model.layers.0]")
    assert tensors_in(partly.model_path)[name] == tensors_in(quantized("llama").model_path)[name]


def test_keys_are_scaled_where_they_enter_the_cache(quantized, model, tmp_path):
    """Qwen3 normalises keys after k_proj, so that the projection's own range would clip them."""
    source = Path(shutil.copytree(model("qwen3"), tmp_path / "loud"))
    edit_tensors(source, lambda tensors: tensors["model.layers.0.self_attn.k_norm.weight"].mul_(50))
    scale = tensors_in(quantized(source).model_path)["model.layers.0.self_attn.k_proj.output_scale"]
    assert scale * 448 > 100


@pytest.mark.parametrize("algorithm", ["null", "gptq", "awq"])
def test_an_expert_that_sees_no_token_gets_sound_weights_and_a_warning(algorithm, quantized, model, tmp_path):
    (tmp_path / "short.txt").write_text(" ".join(tiny.WORDS[:12]))
    source = model("granitemoe", num_local_experts=32, num_experts_per_tok=1)
    result = quantized(source, f"recipe.calibration.dataset={tmp_path}/short.txt", f"recipe.algorithm={algorithm}")
    assert any("No calibration token reached" in warning for warning in result.warnings)
    tensors = tensors_in(result.model_path)
    assert all(0 < value < 0.1 for name, value in tensors.items() if name.endswith("input_scale"))
    assert all(value.float().any() for value in tensors.values())


def test_a_template_in_the_recipe_names_the_kv_layers(quantized):
    result = quantized("llama", "recipe.template.kv_layers=[*.k_proj]", "engine=transformers")
    scales = [name for name in tensors_in(result.model_path) if "output_scale" in name]
    assert len(scales) == 2


def test_a_wrapper_with_no_facts_of_its_own_has_those_of_its_language_model():
    inner = {"model_type": "granitemoehybrid"}
    wrapped = Checkpoint("wrapped", {"model_type": "some_new_wrapper", "text_config": inner}, {}, ())
    vllm = catalog.engine("vllm")
    assert family_facts(wrapped, vllm).renamed
    assert family_facts(wrapped, vllm) == family_facts(Checkpoint("plain", inner, {}, ()), vllm)


def test_a_wrapper_with_facts_of_its_own_keeps_those_of_its_language_model(monkeypatch):
    own = InEngine(renamed={"tower": "visual"}, no_overrides=("*.qkv",), splits_gate_up=True)
    monkeypatch.setitem(families(), "llava", families()["llava"].model_copy(update={"engines": {"sglang": own}}))
    wrapped = Checkpoint("wrapped", {"model_type": "llava", "text_config": {"model_type": "falcon_h1"}}, {}, ())
    facts = family_facts(wrapped, catalog.engine("sglang"))
    assert list(facts.renamed.values()) == [".mixer.", ".mlp.", "visual"]
    assert facts.no_overrides == ("*.self_attn.*", "*.qkv")
    assert (facts.no_exclusions, facts.splits_gate_up) == (("*.self_attn.*",), True)
    assert wrapped.family.engines["sglang"] == facts
