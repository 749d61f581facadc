"""recipe=auto."""

import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import edit_tensors, tensors_in
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.config.compose import request_from
from hyperquant.core import cache
from hyperquant.core.run_files import read_result
from hyperquant.jobs.folder import weight_bytes
from hyperquant.jobs.search.solver import Solver
from hyperquant.planning.needs import estimate_needs
from hyperquant.planning.verdict import judge, judge_for


def plan_of(source, *words):
    verdict = judge(request_from(["recipe=auto", "gpu=mi355x", f"model={source}", *words]))
    assert verdict.reasons == []
    return verdict.plan


def weights_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


@pytest.fixture(scope="session")
def searched(quantized):
    return lambda source, *words: quantized(source, "allow_emulated=false", *words, recipe="auto")


def test_tighter_goals_are_met_by_larger_models(searched):
    limits = (0.012, 0.005, 0.001)
    results = [searched("llama", f"recipe.goal.max_kl={limit}") for limit in limits]
    assert all(r.status == "done" and r.fidelity.kl <= limit for r, limit in zip(results, limits, strict=True))
    assert results[0].size.export_bytes < results[1].size.export_bytes < results[2].size.export_bytes
    assert results[1].fidelity.kl > 0.7 * limits[1]


@pytest.mark.parametrize("model_type", ["llama", "granitemoehybrid", "qwen3_moe", "olmo2"])
def test_its_recipe_has_no_goal_and_gives_the_same_bytes(model_type, searched, model, cli):
    budget = int(1.15 * plan_of(model(model_type), "recipe.goal.max_gb=1").export_bytes)
    result = searched(model_type, f"recipe.goal.max_gb={budget / 1e9}")
    assert 0.93 * budget < result.size.export_bytes <= budget
    assert len({group.chosen for group in result.search.sensitivity}) > 1
    recipe = Path(result.run_folder, "recipe.yaml")
    assert "goal" not in recipe.read_text()
    done = cli(f"recipe={recipe}", "gpu=mi355x", "output_dir=again")
    assert (done.code, "sensitivity" in done.err) == (0, False)
    assert weights_in("again/model") == weights_in(result.model_path)
    page = Path(result.run_folder, "report.html").read_text()
    assert ("<polyline" in page, page.count("--shade: ")) == (True, len(result.search.sensitivity))


def test_the_layer_that_matters_most_gets_the_bits(searched, model, tmp_path):
    source = shutil.copytree(model("mistral"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(12))
    budget = plan_of(source, "recipe.goal.schemes=[uint4_wo_32,ptpc_fp8]").export_bytes + 7500
    words = ["recipe.goal.schemes=[uint4_wo_32,ptpc_fp8]", f"recipe.goal.max_gb={budget / 1e9}"]
    wider = [group for group in searched(source, *words).search.sensitivity if group.chosen != "uint4_wo_32"]
    assert [(group.block, group.layers) for group in wider] == [(1, "self_attn o")]


def estimate_over_measured(searched, source, scheme):
    words = ["recipe.algorithm=null", f"recipe.goal.schemes=[{scheme}]"]
    before = set(cache.cache_folder().glob("sensitivity/*[!k]"))
    budget = plan_of(source, *words).export_bytes * 1.001
    result = searched(source, *words, f"recipe.goal.max_gb={budget / 1e9}")
    (file,) = set(cache.cache_folder().glob("sensitivity/*[!k]")) - before
    return sum(costs[scheme] for costs in json.loads(file.read_text()).values()) / result.fidelity.kl


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("mistral", "uint4_wo_32"), ("mistral", "mxfp4"), ("qwen3", "int8")]
)
def test_the_estimate_is_near_the_measured_divergence(model_type, scheme, searched, model):
    assert 0.5 < estimate_over_measured(searched, model(model_type), scheme) < 2


@pytest.mark.parametrize("scheme", ["ptpc_int8", "int8", "mxfp4"])
def test_the_estimate_holds_where_an_outlier_rounds_the_rest_to_zero(scheme, searched, model, tmp_path):
    def plant_outliers(tensors):
        """The inputs of the last layer are all positive and pull one way, beside huge ones that it ignores."""
        gate, up, down = (tensors[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        tensors["model.embed_tokens.weight"].add_(0.5)
        gate.fill_(0.01)
        up.fill_(0.01)[::32] = 10
        down.copy_(down[:, 1:2].sign() / 1000)[:, ::32] = 0

    source = shutil.copytree(model("mistral"), tmp_path / "source")
    edit_tensors(source, plant_outliers)
    assert 0.5 < estimate_over_measured(searched, source, scheme) < 2


def test_a_goal_out_of_reach_is_exit_4_with_the_best_model(searched, model):
    budget = plan_of(model()).export_bytes * 1.1
    result = searched("llama", "recipe.goal.max_kl=1e-6", f"recipe.goal.max_gb={budget / 1e9}")
    assert (result.exit_code, result.size.export_bytes <= budget) == (4, True)
    assert result.fidelity.kl == min(trial.kl for trial in result.search.trials)
    assert tensors_in(result.model_path)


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
        (["recipe.goal.schemes=[nvfp4]", "gpu=b200"], "two stages"),
        (["recipe.evaluation.text=null"], "no text to measure"),
        (["recipe.export.format=onnx"], "no search for onnx"),
        (["gpu.memory_gb=0.5"], "does not fit"),
        (["tp=3"], "tp"),
        (["recipe.kv_cache=fp8", "recipe.attention=fp8"], "one scheme for all q projections"),
    ],
)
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
    assert set(plan_of(model(), *words).choices.schemes) == schemes


def test_an_emulated_scheme_never_displaces_a_native_one(model):
    assert plan_of(model(), "allow_emulated=true").choices.schemes == plan_of(model()).choices.schemes


def test_fp8_attention_is_searched_around_once_it_is_settled(model):
    plan = plan_of(model(), "recipe.kv_cache=fp8", "recipe.attention=fp8", "recipe.layers={*self_attn: ptpc_fp8}")
    assert all("mlp" in layer.name for decision in plan.choices.decisions for layer in decision.layers)


@pytest.mark.parametrize(("room", "code"), [(1.2, 0), (1.01, 4)])
def test_a_size_is_held_against_the_real_files(room, code, model, text, cli, monkeypatch):
    budget = int(room * plan_of(model()).export_bytes)
    monkeypatch.setattr("hyperquant.jobs.stages.weight_bytes", lambda folder: int(1.05 * weight_bytes(folder)))
    done = cli(
        "recipe=auto", "gpu=mi355x", f"model={model()}", *text, f"recipe.goal.max_gb={budget / 1e9}", "output_dir=run"
    )
    result = read_result(Path("run"))
    assert (done.code, result.size.export_bytes > budget, "above max_gb" in done.out) == (code, bool(code), bool(code))
    assert result.search.trials[0].export_bytes > budget


def test_the_disk_must_hold_two_of_the_largest_trial(model):
    plan = plan_of(model())
    assert (
        estimate_needs(plan).disk_bytes - estimate_needs(replace(plan, choices=None)).disk_bytes
        > plan.source.tensor_bytes
    )


def test_it_must_fit():
    def most(*words):
        return judge(request_from(["recipe=auto", "gpu=t4", "params=13b", *words])).plan.choices.most_bytes

    assert 6e9 < most() < 14e9
    assert most("tp=2") > 2 * most()


@pytest.fixture(scope="module", params=["granitemoehybrid", "llama"])
def deep_plan(request, model):
    changes = {"num_hidden_layers": 12, "hidden_size": 64, "num_attention_heads": 2} if request.param == "llama" else {}
    return plan_of(model(request.param, **changes), "tp=2")


@given(st.randoms(use_true_random=False))
def test_any_choice_is_a_recipe_that_the_plan_accepts_and_reads_back(deep_plan, randomness):
    choices = deep_plan.choices
    picks = [choices.smallest[0], *(randomness.choice(decision.options) for decision in choices.decisions[1:])]
    recipe = choices.recipe(choices.request.recipe, picks)
    verdict = judge_for(choices.request.model_copy(update={"recipe": recipe}), deep_plan.source)
    assert verdict.reasons == []
    assert verdict.plan.selection.schemes == {layer: name for option in picks for layer, name in option.types.items()}
    assert verdict.plan.export_bytes == pytest.approx(choices.bytes_of(picks), rel=0.002)

    def weights_in(scheme):
        return sum(x.rows * x.columns for x, name in verdict.plan.selection.schemes.items() if name == scheme)

    assert weights_in(recipe.scheme) == max(map(weights_in, choices.schemes))


@pytest.fixture(scope="module")
def few_choices(model):
    return plan_of(model(num_hidden_layers=1), "recipe.goal.schemes=[ptpc_fp8,uint4_wo_32,mxfp4]").choices


@given(st.randoms(use_true_random=True), st.floats(1, 2.5))
def test_the_solver_finds_what_trying_everything_finds(few_choices, randomness, room):
    choices = few_choices
    costs = {
        x.name: {name: randomness.random() for name in choices.schemes} for d in choices.decisions for x in d.layers
    }
    solver, most = Solver(choices, costs), int(room * choices.bytes_of(choices.smallest))
    every = [p for p in itertools.product(*(d.options for d in choices.decisions)) if any(o.scheme for o in p)]
    best = min(solver.kl_of(picks) for picks in every if choices.bytes_of(picks) <= most)
    assert solver.kl_of(solver.most_faithful(most)) == pytest.approx(best, rel=1e-3)
    least = min(choices.bytes_of(picks) for picks in every if solver.kl_of(picks) <= 1.2 * best)
    assert choices.bytes_of(solver.smallest(1.2 * best, None)) == pytest.approx(least, rel=2e-3)
