"""What an engine's code for one family cannot load is refused, and its nearest neighbour is not."""

from functools import cache

import pytest
from family_runs import verdict_on
from helpers import text_of
from plans import search_plan_of
from tiny_families import save_family

from hyperquant.config import catalog
from hyperquant.planning import rules
from hyperquant.planning.selection import Selection

GRANITE = "granitemoehybrid"
SGLANG = "engine=sglang"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    ("family", "words", "remedy", "reason"),
    [
        (GRANITE, ["recipe.scheme=fp8", "tp=2"], "tp=1", "in_proj in fp8 at tp=2"),
        (GRANITE, ["recipe.scheme=int4_wo_32", "tp=2"], "recipe.exclude_layers=[*.in_proj]", "in int4_wo_32 at tp=2"),
        (GRANITE, [SGLANG, "tp=2"], "engine=vllm", "SGLang loads no quantized model at tp=2"),
        (
            GRANITE,
            ["recipe.layers={*mamba:int8}"],
            "recipe.exclude_layers=[*shared_mlp]",
            "vLLM reads one scheme for all of *in_proj, *input_linear",
        ),
        ("deepseek_v4", ["recipe.scheme=fp8"], "recipe.scheme=nvfp4", "cannot load fp8's input scales"),
        ("gpt_oss", ["recipe.scheme=nvfp4"], "recipe.layers={*experts:mxfp4}", "the experts of gpt_oss in nvfp4"),
        ("phi3", ["recipe.layers={*1.mlp:int8}"], "recipe.scheme=int8", "reads one scheme for all of"),
        ("phi", [SGLANG, "recipe.exclude_layers=[*fc1]"], "engine=vllm", "fc1 and 1 more unquantized"),
        ("gpt_oss", ["recipe.exclude_layers=[*experts]"], "recipe.exclude_layers=[*self_attn]", "more unquantized"),
        (
            "llama",
            [SGLANG, "recipe.kv_cache=fp8", "recipe.layers={*0.self_attn:fp8}"],
            "recipe.kv_cache=null",
            "SGLang refuses KV-cache scales with an override on attention",
        ),
    ],
)
@pytest.mark.slow
def test_a_refusal_and_its_remedy(family, words, remedy, reason, source):
    assert reason in text_of(verdict_on(source(family), *words).refusals)
    kept = [word for word in words if word.partition("=")[0] != remedy.partition("=")[0]]
    assert text_of(verdict_on(source(family), *kept, remedy, "allow_emulated=true").reasons) == ""


def test_an_export_with_a_layer_that_engines_never_quantize_is_found(source):
    plan = verdict_on(source("glm_moe_dsa")).plan
    [layer, *_] = [layer for layer in plan.anatomy.layers if layer.leaf == "weights_proj"]
    selection = Selection(plan.selection.schemes | {layer: "ptpc_fp8"})
    subject = rules.Subject(plan.source, plan.anatomy.layers, selection, catalog.engine("vllm"), 1)
    assert f"vLLM loads {layer.name} only unquantized" in text_of(rules.check(subject))


@pytest.mark.parametrize(("family", "engine"), [("lfm2", "vllm"), (GRANITE, "sglang")])
def test_kv_scales_that_the_engine_would_not_read_are_left_out_with_a_warning(family, engine, source):
    verdict = verdict_on(source(family), f"engine={engine}", recipe="fp8")
    assert (verdict.reasons, verdict.plan.selection.kv_layers) == ([], ())
    assert "reads no KV-cache scales" in text_of(verdict.warnings)


def test_a_search_gives_one_scheme_to_the_layers_on_which_vllm_ignores_overrides(source):
    decisions = search_plan_of(source("phi3")).choices.decisions
    [tied] = [decision for decision in decisions if len(decision.layers) > 1]
    assert sorted(layer.leaf for layer in tied.layers) == ["gate_up_proj"] * 2 + ["qkv_proj"] * 2


def test_a_search_keeps_to_the_schemes_in_which_mamba_can_be_cut(source):
    plan = search_plan_of(source(GRANITE), "tp=2", "recipe.goal.schemes=[ptpc_fp8,uint4_wo_32]")
    for decision in plan.choices.decisions:
        is_mamba = any(layer.leaf == "in_proj" for layer in decision.layers)
        assert ("uint4_wo_32" in [option.scheme for option in decision.options]) != is_mamba
