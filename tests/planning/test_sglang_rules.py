"""What the plan and `verify` make of SGLang's loader. tests/engines/test_sglang_families.py asks the loader itself."""

import re
from functools import cache

import pytest
import sglang_models
from compressed import FORMAT
from family_runs import verdict_on
from helpers import edit_json, text_of
from in_engines import export
from plans import search_plan_of

from hyperquant.config import catalog
from hyperquant.formats import format_named

SGLANG = "engine=sglang"
COMPRESSED = [FORMAT, "gpu=h100"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case: sglang_models.save(tmp_path_factory.mktemp(case), case))


@pytest.mark.parametrize(
    ("case", "in_quark", "in_compressed_tensors"),
    [
        ("mistral", True, True),
        ("granite", False, False),  # It has Mistral's family, and another class.
        ("cohere", False, True),
        ("minimax_m2", False, True),
        ("olmo2", False, False),
        ("starcoder2", False, False),
        ("qwen3_next", False, False),
        ("qwen3_moe", False, False),
        ("glm4", False, False),
        ("llava_llama", True, True),
        ("llava", False, False),  # Its language model is a Qwen2.
        ("gemma4_moe", True, True),
    ],
)
@pytest.mark.slow
def test_kv_scales_are_planned_only_where_sglang_takes_them(case, in_quark, in_compressed_tensors, source):
    for words, is_taken in (([], in_quark), (COMPRESSED, in_compressed_tensors)):
        verdict = verdict_on(source(case), SGLANG, *words, recipe="fp8")
        assert verdict.reasons == []
        assert bool(verdict.plan.selection.kv_layers) == is_taken
        assert ("SGLang reads no KV-cache scales" in text_of(verdict.warnings)) != is_taken
    assert verdict_on(source(case), recipe="fp8").plan.selection.kv_layers


def test_a_model_of_an_unknown_type_gets_no_kv_scales_for_sglang(model):
    verdict = verdict_on(model("helium", head_dim=32), SGLANG, recipe="fp8")
    assert (verdict.reasons, verdict.plan.selection.kv_layers) == ([], ())
    assert "SGLang is not known to read KV-cache scales for helium" in text_of(verdict.warnings)


def test_blocks_that_share_keys_and_values_rule_out_kv_scales(source):
    verdict = verdict_on(source("gemma4"), SGLANG, recipe="fp8")
    assert verdict.plan.selection.kv_layers == ()
    assert "an earlier block's keys and values" in text_of(verdict.warnings)


def test_kv_scales_that_a_recipe_insists_on_are_refused(source):
    verdict = verdict_on(source("granite"), SGLANG, "recipe.template.kv_layers=[*k_proj,*v_proj]", recipe="fp8")
    assert "SGLang does not read KV-cache scales for granite" in text_of(verdict.refusals)


def faults_for_sglang(folder, format_name):
    return text_of(format_named(format_name).check(folder, None, catalog.engine("sglang"), 1, None).faults)


@pytest.mark.parametrize(
    ("case", "words", "is_lost"),
    [("granite", [], True), ("qwen3_moe", [], True), ("cohere", [], True), ("cohere", COMPRESSED, False)],
)
@pytest.mark.slow
def test_verify_finds_the_kv_scales_that_sglang_would_lose(case, words, is_lost, source, tmp_path):
    plan = export(source(case), tmp_path / "export", "recipe=fp8", *words).plan
    faults = faults_for_sglang(tmp_path / "export", plan.recipe.format.name)
    assert ("SGLang does not read KV-cache scales" in faults) == is_lost == bool(faults)


@pytest.mark.slow
def test_verify_finds_a_kv_cache_that_is_declared_for_latent_attention(source, tmp_path):
    export(source("deepseek_v2"), tmp_path / "export", "recipe=ptpc_fp8", *COMPRESSED)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    edit_json(
        tmp_path / "export/config.json", lambda config: config["quantization_config"].update(kv_cache_scheme=scheme)
    )
    assert "SGLang does not read KV-cache scales" in faults_for_sglang(tmp_path / "export", "compressed_tensors")


@pytest.mark.parametrize(
    ("case", "words", "reason"),
    [
        ("jamba", [], "SGLang cannot load jamba: it has no class for it"),
        ("llama4_text", ["recipe.scheme=fp8"], "SGLang cannot load llama4_text"),
        ("smollm3", COMPRESSED, "SGLang builds smollm3 from transformers' code"),
        ("gpt_oss", ["recipe=mxfp4_moe"], "the experts of gpt_oss in mxfp4. Choose another engine."),
        ("glm4_moe", ["recipe=mxfp4_moe"], "but in block 1 they are excluded"),
        ("deepseek_v3", [*COMPRESSED, "recipe.layers={experts:fp8}"], "they are in another scheme"),
        ("qwen3_moe", [*COMPRESSED, "recipe.layers={experts:int4_wo_32}"], "experts in int4_wo_32 beside ptpc_fp8"),
        ("qwen3_vl", ["recipe.layers={mlp:mxfp4}"], "SGLang reads one scheme for all of"),
    ],
)
@pytest.mark.slow
def test_what_sglang_cannot_load_is_refused_for_it_alone(case, words, reason, source):
    assert reason in text_of(verdict_on(source(case), SGLANG, *words).refusals)
    assert text_of(verdict_on(source(case), *words, "allow_emulated=true").reasons) == ""


@pytest.mark.parametrize("words", [["recipe=mxfp4_moe"], ["recipe.layers={experts:mxfp4}"]])
def test_deepseeks_shared_experts_may_keep_more_bits_in_quarks_format(words, source):
    assert verdict_on(source("deepseek_v3"), SGLANG, *words).reasons == []


@pytest.mark.parametrize(
    ("case", "scheme", "excluded"),
    [
        ("deepseek_v3", "fp8", "model.layers.*.self_attn.kv_a_proj_with_mqa,model.layers.*.self_attn.q_a_proj"),
        ("falcon_h1", "ptpc_fp8", "model.layers.*.mamba.in_proj,model.layers.*.mamba.out_proj"),
        ("gemma4", "ptpc_fp8", ",".join(f"model.language_model.layers.{block}.self_attn.q_proj" for block in (2, 3))),
    ],
)
def test_a_layer_that_sglang_rejects_is_refused_with_the_exclusion_that_mends_it(case, scheme, excluded, source):
    words = [SGLANG, f"recipe.scheme={scheme}"]
    [refusal] = verdict_on(source(case), *words).refusals
    remedy = re.search("'(.*)'", refusal.fix)[1]
    assert remedy == f"recipe.exclude_layers=[{excluded}]"
    assert verdict_on(source(case), *words, remedy).reasons == []


def test_a_search_offers_only_what_sglang_loads(source):
    for decision in search_plan_of(source("falcon_h1"), SGLANG).choices.decisions:
        if decision.layers[0].role == "mixer":
            assert [option.scheme for option in decision.options] == [None]

    decisions = search_plan_of(source("glm4_moe"), SGLANG, *COMPRESSED).choices.decisions
    [experts] = [decision for decision in decisions if any(layer.expert for layer in decision.layers)]
    assert {layer.role for layer in experts.layers} == {"experts", "shared_experts"}
    assert not any("int4" in str(option.scheme) for option in experts.options)
