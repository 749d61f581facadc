"""What is planned, refused and left out in compressed-tensors, and the reasons for it in transformers."""

from pathlib import Path

import pytest
from compressed import FORMAT, NO_KV, assert_transformers_predicts_what_we_measured, write
from family_runs import verdict_on
from helpers import text_of
from tiny_families import FAMILIES, save_family

from hyperquant.config import catalog
from hyperquant.formats.compressed_tensors import in_transformers
from hyperquant.planning.matrix import rule_for

ENTRY = catalog.formats()["compressed_tensors"]
IN_TRANSFORMERS = ("engine=transformers", "allow_emulated=true")


@pytest.mark.parametrize("name", ENTRY.engines)
def test_the_rules_cover_its_schemes_and_no_others_and_say_why_not(name):
    engine = catalog.loader(name, ENTRY.name)
    for scheme in catalog.schemes():
        for gpu in catalog.gpus():
            for kind in ("dense", "experts"):
                rule = rule_for(engine, gpu, scheme, kind)
                assert rule.why or rule.support in ("native", "weight-only")
                if scheme in ENTRY.schemes:
                    assert rule in engine.rules
                else:
                    assert rule.support == "unsupported"


@pytest.mark.parametrize(
    ("words", "gpu"),
    [(["recipe.scheme=fp8"], "a100"), (["recipe.scheme=nvfp4", "engine=sglang"], "b200")],
)
def test_where_only_this_format_runs_the_refusal_says_so(words, gpu, model):
    assert f"With {FORMAT}, it runs on {gpu}." in text_of(verdict_on(model(), *words, gpu=gpu).refusals)
    assert verdict_on(model(), *words, FORMAT, gpu=gpu).reasons == []


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe.scheme=mxfp6_e2m3"], "mxfp6_e2m3 cannot be written as compressed-tensors"),
        (["recipe.layers={*mlp:mxfp4_fp8}"], "mxfp4_fp8 cannot be written as compressed-tensors"),
        (["recipe.kv_cache=fp8", "recipe.attention=fp8"], "Set 'recipe.attention=null'"),
        (["recipe.layers={lm_head:fp8}"], "the head and the routers stay"),
        (["recipe.layers={*q_proj:fp8}"], "must share one scheme"),
        (["recipe.scheme=mxfp4_weight_only"], "would round the activations to MXFP4 too"),
        (["recipe.kv_cache=fp8", "recipe.template.kv_layers=['*.0.*.k_proj','*.0.*.v_proj']"], "in every block"),
        (["recipe.kv_cache=fp8", "recipe.template.kv_layers=['*.k_proj']"], "in every block"),
        (["engine=llamacpp"], "does not load compressed-tensors"),
    ],
)
def test_what_it_cannot_hold_is_refused(words, reason, model):
    assert reason in text_of(verdict_on(model("mixtral"), FORMAT, *words).reasons)


@pytest.mark.parametrize(("family", "scheme"), [("gpt_oss", "mxfp4"), ("granitemoehybrid", "nvfp4")])
def test_a_familys_fact_about_this_format_holds_in_no_other(family, scheme):
    words = [save_family(Path("source").absolute(), family), f"recipe.scheme={scheme}"]
    assert f"cannot load the experts of {family}" in text_of(verdict_on(*words, FORMAT, gpu="b200").refusals)
    assert verdict_on(*words, FORMAT, "recipe.exclude_layers=[*.experts]", gpu="b200").reasons == []
    assert verdict_on(*words, gpu="b200").reasons == []


def test_the_online_rotation_is_left_out_with_a_warning(model):
    verdict = verdict_on(model(), FORMAT, recipe="mxfp4_tuned", gpu="b200")
    assert verdict.plan.recipe.algorithm == ("gradient_balance", "two_sided")
    assert "online_rotation is left out, since hyperquant does not write it in compressed-tensors." in verdict.warnings


def test_with_no_scheme_the_plan_lists_this_formats(plan, model):
    answer = plan(FORMAT, "gpu=a100", f"model={model()}")
    assert tuple(option["scheme"] for option in answer["options"]) == ("source", *ENTRY.schemes)
    assert f"recipe=ptpc_int8 {FORMAT} gpu=a100" in answer["advice"]


NOT_IN_TRANSFORMERS = [
    ("granitemoe", [], "only stacked in one tensor"),
    ("mixtral", ["recipe.layers={*0.*.experts:int4_wo_32}"], "one scheme for the experts of all blocks"),
    ("mixtral", ["recipe.scheme=int4_wo_32", "recipe.exclude_layers=[*.experts]"], "leaves unquantized experts"),
    ("gemma3", ["recipe.kv_cache=fp8"], "cannot load KV-cache scales"),
    ("gemma3", ["recipe.scheme=int8"], "fails on the FP32 scales"),
]


@pytest.mark.parametrize(("model_type", "words", "reason"), NOT_IN_TRANSFORMERS)
def test_what_transformers_would_not_load_is_refused(model_type, words, reason, model):
    assert reason in text_of(verdict_on(model(model_type), FORMAT, *IN_TRANSFORMERS, *words).reasons)
    assert verdict_on(model(model_type), FORMAT, *words, gpu="h100").reasons == []


@pytest.mark.long
@pytest.mark.parametrize(("model_type", "words"), [case[:2] for case in NOT_IN_TRANSFORMERS if "FP32" not in case[2]])
def test_transformers_still_does_not_load_it(model_type, words, model, monkeypatch):
    """When a case fails, its rule in in_transformers.py can go."""
    monkeypatch.setattr(in_transformers, "problems", lambda *_: ())
    exporter = write(model(model_type), Path("export"), *IN_TRANSFORMERS, *words)
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        assert_transformers_predicts_what_we_measured(exporter, Path("export"))


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["fp8", "int4_wo_32", "mxfp4", "mxfp4_weight_only"])
def test_transformers_decodes_experts(scheme, model):
    exporter = write(model("mixtral"), Path("export"), *IN_TRANSFORMERS, f"recipe.scheme={scheme}")
    assert_transformers_predicts_what_we_measured(exporter, Path("export"), share=2)


@pytest.mark.long
def test_llama4s_experts_load_only_quantized_and_take_an_override():
    source = save_family(Path("source").absolute(), "llama4")
    excluded = verdict_on(source, FORMAT, *IN_TRANSFORMERS, "recipe.exclude_layers=[*.experts]")
    assert "unloaded unless they are quantized" in text_of(excluded.reasons)
    exporter = write(source, Path("export"), *IN_TRANSFORMERS, "recipe.layers={*.experts:int4_wo_32}")
    assert_transformers_predicts_what_we_measured(exporter, Path("export"), share=2)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_every_family(family):
    source = save_family(Path("source").absolute(), family)
    words = [*IN_TRANSFORMERS, "recipe.kv_cache=fp8"]
    reasons = text_of(verdict_on(source, FORMAT, *words).reasons)
    if "KV-cache scales" in reasons:
        words.append(NO_KV)
    if "only stacked" in reasons:
        words.append("recipe.exclude_layers=[*.experts]")
    exporter = write(source, Path("export"), *words)
    assert_transformers_predicts_what_we_measured(exporter, Path("export"), share=2)


def test_experts_in_int4_with_fp8_activations_need_widths_that_divide_by_256(plan, model):
    words = ["recipe=ptpc_fp8", FORMAT, "gpu=h100", "recipe.scheme=W4AFP8", "recipe.include_layers=[experts]"]
    assert "does not divide by 256" in plan(*words, f"model={model('mixtral')}")["reasons"][0]["message"]
    assert plan(*words, f"model={model('mixtral', hidden_size=256, intermediate_size=256)}")["supported"]
