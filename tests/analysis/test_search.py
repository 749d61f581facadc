"""recipe=auto, from the goal to the model."""

from pathlib import Path

import pytest
from helpers import tensors_in
from plans import search_plan_of

from hyperquant.core.measurements import Sinks
from hyperquant.core.run_files import read_result
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.jobs.folder import weight_bytes


def weights_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


def test_tighter_goals_are_met_by_larger_models(searched):
    limits = (0.012, 0.005, 0.001)
    results = [searched("llama", f"recipe.goal.max_kl={limit}") for limit in limits]
    assert all(r.status == "done" and r.fidelity.kl <= limit for r, limit in zip(results, limits, strict=True))
    assert results[0].size.export_bytes < results[1].size.export_bytes < results[2].size.export_bytes
    assert results[1].fidelity.kl > 0.7 * limits[1]


@pytest.mark.parametrize("model_type", ["llama", "granitemoehybrid", "qwen3_moe", "olmo"])
@pytest.mark.long
def test_its_recipe_has_no_goal_and_gives_the_same_bytes(model_type, searched, model, cli):
    budget = int(1.15 * search_plan_of(model(model_type), "recipe.goal.max_gb=1").export_bytes)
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


def test_a_goal_out_of_reach_is_exit_4_with_the_best_model(searched, model):
    budget = search_plan_of(model()).export_bytes * 1.1
    result = searched("llama", "recipe.goal.max_kl=1e-6", f"recipe.goal.max_gb={budget / 1e9}")
    assert (result.exit_code, result.size.export_bytes <= budget) == (4, True)
    assert result.fidelity.kl == min(trial.kl for trial in result.search.trials)
    assert tensors_in(result.model_path)


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "winner"), [((0, 0), 1), ((0, 1), 0), ((1, 1), 1)])
def test_a_smaller_trial_does_not_win_by_losing_sinks(lost, winner, model, text, cli, monkeypatch):
    measure, findings = Evaluator.fidelity, zip((0.001, 0.0019), lost, strict=True)

    def scripted(*arguments):
        kl, count = next(findings)
        sinks = Sinks(tried=9, formed=9, lost=count, lost_in_most_prompts=False)
        return measure(*arguments).model_copy(update={"kl": kl, "sinks": sinks})

    monkeypatch.setattr(Evaluator, "fidelity", scripted)
    cli("recipe=auto", "gpu=mi355x", f"model={model()}", *text, "recipe.goal.max_kl=0.002", "output_dir=run")
    result = read_result(Path("run"))
    sizes = [trial.export_bytes for trial in result.search.trials]
    assert sizes[1] < sizes[0]
    assert (result.size.export_bytes, result.fidelity.sinks.lost) == (sizes[winner], lost[winner])


@pytest.mark.slow
@pytest.mark.parametrize(("room", "code"), [(1.2, 0), (1.01, 4)])
def test_a_size_is_held_against_the_real_files(room, code, model, text, cli, monkeypatch):
    budget = int(room * search_plan_of(model()).export_bytes)
    monkeypatch.setattr("hyperquant.jobs.stages.weight_bytes", lambda folder: int(1.05 * weight_bytes(folder)))
    done = cli(
        "recipe=auto", "gpu=mi355x", f"model={model()}", *text, f"recipe.goal.max_gb={budget / 1e9}", "output_dir=run"
    )
    result = read_result(Path("run"))
    assert (done.code, result.size.export_bytes > budget, "above max_gb" in done.out) == (code, bool(code), bool(code))
    assert result.search.trials[0].export_bytes > budget
