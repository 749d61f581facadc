"""What recipe=auto may choose from, and the goals that it refuses."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from plans import search_plan_of

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge
from hyperquant.planning.needs import estimate_needs
from hyperquant.planning.verdict import judge_variant


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe.goal.max_gb=0.0001"], "The smallest model that this GPU and engine can serve is"),
        (["recipe.goal.max_kl=0"], "greater than 0"),
        (["recipe.goal.quality=hihg"], "Did you mean high"),
        (["recipe.goal.quality=low", "recipe.goal.max_kl=0.1"], "Keep one"),
        (["recipe.scheme=fp8"], "A goal chooses it"),
        (["recipe.goal.schemes=[mxfp4]", "gpu=mi300x"], "None of its schemes runs well"),
        (["recipe.goal.schemes=[Q4_0]"], "cannot be written"),
        (["recipe.goal.schemes=[nvfp4]", "gpu=b200", "recipe.algorithm=awq"], "two stages"),
        (["recipe.evaluation.text=null"], "no text to measure"),
        (["recipe.export.format=onnx"], "no search for onnx"),
        (["gpu.memory_gb=0.5"], "does not fit"),
        (["tp=3"], "tp"),
        (["recipe.kv_cache=fp8", "recipe.attention=fp8"], "one scheme for all q projections"),
    ],
)
@pytest.mark.slow
def test_a_goal_that_the_plan_can_rule_out_is_exit_2(words, reason, cli, model):
    done = cli("recipe=auto", "gpu=mi355x", f"model={model()}", *words)
    assert (done.code, reason in done.err) == (2, True), done.err


def test_the_size_that_a_refusal_names_is_accepted(cli, model):
    words = ["plan", "recipe=auto", "gpu=a100", f"model={model()}"]
    enough = cli(*words, "recipe.goal.max_gb=0.0001").out.partition("Raise it to ")[2].split()[0].rstrip(".")
    assert "Goal: the most faithful" in cli(*words, f"recipe.goal.max_gb={enough}").out


@pytest.mark.parametrize(
    ("words", "schemes"),
    [
        (["gpu=a100"], {"ptpc_int8", "uint4_wo_32", "uint4_wo_64", "uint4_wo_128", "mxfp4_weight_only"}),
        (["gpu=mi300x", "engine=sglang"], {"ptpc_fp8", "int4_wo_32", "int4_wo_64", "int4_wo_128"}),
        (["gpu=t4", "engine=llamacpp", "recipe.goal.schemes=[q8_0,q4_k]"], {"Q8_0", "Q4_K_M"}),
    ],
)
def test_it_considers_only_what_runs_well(words, schemes, model):
    assert set(search_plan_of(model(), *words).choices.schemes) == schemes


def test_an_emulated_scheme_never_displaces_a_native_one(model):
    assert search_plan_of(model(), "allow_emulated=true").choices.schemes == search_plan_of(model()).choices.schemes


def test_fp8_attention_is_searched_around_once_it_is_settled(model):
    plan = search_plan_of(
        model(), "recipe.kv_cache=fp8", "recipe.attention=fp8", "recipe.layers={*self_attn: ptpc_fp8}"
    )
    assert all("mlp" in layer.name for decision in plan.choices.decisions for layer in decision.layers)


def test_the_disk_must_hold_two_of_the_largest_trial(model):
    plan = search_plan_of(model())
    assert (
        estimate_needs(plan).disk_bytes - estimate_needs(replace(plan, choices=None)).disk_bytes
        > plan.source.tensor_bytes
    )


@pytest.mark.slow
def test_it_must_fit():
    def most(*words):
        return judge(request_from(["recipe=auto", "gpu=t4", "params=13b", *words])).plan.choices.most_bytes

    assert 6e9 < most() < 14e9
    assert most("tp=2") > 2 * most()


@pytest.fixture(scope="module", params=["granitemoehybrid", "llama"])
def deep_plan(request, model):
    changes = {"num_hidden_layers": 12, "hidden_size": 64, "num_attention_heads": 2} if request.param == "llama" else {}
    return search_plan_of(model(request.param, **changes), "tp=2")


@pytest.mark.slow
@given(st.randoms(use_true_random=False))
def test_any_choice_is_a_recipe_that_the_plan_accepts_and_reads_back(deep_plan, randomness):
    choices = deep_plan.choices
    picks = [choices.smallest[0], *(randomness.choice(decision.options) for decision in choices.decisions[1:])]
    recipe = choices.recipe(choices.request.recipe, picks)
    verdict = judge_variant(choices.request.model_copy(update={"recipe": recipe}), deep_plan)
    assert verdict.reasons == []
    assert verdict.plan.selection.schemes == {layer: name for option in picks for layer, name in option.types.items()}
    assert verdict.plan.export_bytes == pytest.approx(choices.bytes_of(picks), rel=0.002)

    def weights_in(scheme):
        return sum(x.rows * x.columns for x, name in verdict.plan.selection.schemes.items() if name == scheme)

    assert weights_in(recipe.scheme) == max(map(weights_in, choices.schemes))


@pytest.mark.parametrize("layers", ["{}", "{*.0.self_attn:ptpc_fp8}", "{attention:int4_wo_32}"])
def test_no_choice_for_sglang_gives_an_override_to_a_layer_with_kv_scales(layers, model):
    plan = search_plan_of(model(), "engine=sglang", "recipe.kv_cache=fp8", f"recipe.layers={layers}")
    choices = plan.choices
    randomness = random.Random(0)
    for _ in range(12):
        picks = [choices.smallest[0], *(randomness.choice(decision.options) for decision in choices.decisions[1:])]
        recipe = choices.recipe(choices.request.recipe, picks)
        verdict = judge_variant(choices.request.model_copy(update={"recipe": recipe}), plan)
        assert (verdict.reasons, verdict.plan.recipe.kv_cache) == ([], "fp8")
        assert verdict.plan.export_bytes == pytest.approx(choices.bytes_of(picks), rel=0.01)
