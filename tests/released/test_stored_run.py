"""A run folder and a recipe from version 0.2.0 still open, and still give the same model."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import assert_holds, bytes_in, config_of, edit_tensors, result_in, tensors_in

import hyperquant
from hyperquant.config.digests import Digests
from hyperquant.core.run_files import read_result
from hyperquant.jobs.migration import open_recipe
from hyperquant.jobs.saved_recipe import SavedRecipe


def recipe_in(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_text())


def new_recipe_in(folder):
    """A later version writes paths from the run's folder. They must name the same files."""
    recipe = recipe_in(folder)
    for holder, key in ((recipe, "model"), (recipe["calibration"], "dataset"), (recipe["evaluation"], "text")):
        holder[key] = str((folder / holder[key]).resolve())
    return recipe


def assert_same_export(new, old):
    new_tensors = tensors_in(new)
    old_tensors = tensors_in(old)
    assert any(name.endswith("weight_scale") for name in old_tensors)
    assert new_tensors.keys() == old_tensors.keys()
    for name, expected in old_tensors.items():
        tensor = new_tensors[name]
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape), name
        assert torch.equal(tensor.flatten().view(torch.uint8), expected.flatten().view(torch.uint8)), name
    assert config_of(new) == config_of(old)


def assert_same_measurements(new, old):
    """Another CPU sums in another order, so the figures are near the stored ones and the text is the same."""
    assert new["fidelity"]["text"] == Path(old["fidelity"]["text"]).name
    for key in ("tokens", "samples_digest"):
        assert new["fidelity"][key] == old["fidelity"][key]
    for key in ("kl", "source_perplexity", "export_perplexity"):
        assert new["fidelity"][key] == pytest.approx(old["fidelity"][key], rel=0.1)
    (new_score,) = new["recovery"]
    (old_score,) = old["recovery"]
    for key in ("task", "metric", "filter", "samples"):
        assert new_score[key] == old_score[key]
    for key in ("source", "quantized"):
        assert new_score[key] == pytest.approx(old_score[key], abs=1.5 / old_score["samples"])


def test_every_stored_result_opens_whole(stored):
    files = list(stored.parent.rglob("result.json"))
    assert len(files) == 10
    for file in files:
        result = hyperquant.Result.model_validate_json(file.read_bytes())
        assert_holds(result.model_dump(mode="json"), json.loads(file.read_text()))
        # Unknown keys are kept, so a renamed field would otherwise go unnoticed.
        assert not result.model_extra


def test_compare_gives_the_stored_figures_under_their_names(home, cli):
    result = result_in(home / "run")
    expected = {
        "run": "run",
        "status": "done",
        "recipe": "ours",
        "scheme": "ptpc_fp8",
        "model": "source",
        "gpu": "mi355x",
        "model_path": str(home / "run/model"),
        "export_bytes": result["size"]["export_bytes"],
        "kl": result["fidelity"]["kl"],
        "top1": result["fidelity"]["top1"],
        "least_recovery_percent": result["recovery"][0]["recovery_percent"],
        "best": True,
        "note": None,
        "peak_output_tokens_per_second": None,
        "speed_up": None,
    }
    assert_holds(json.loads(cli("compare", "run", "--json").out), [expected])
    (row,) = csv.DictReader(io.StringIO(cli("compare", "run/result.json", "--csv").out))
    assert row.keys() >= expected.keys()
    assert float(row["kl"]) == expected["kl"]


@pytest.mark.parametrize(
    ("flags", "mark"),
    [
        ([], "done"),
        (["--format", "table"], "done"),
        (["--format", "csv"], "run,"),
        (["--format", "json"], '"status": "done"'),
        (["--format", "markdown"], "| done |"),
        (["--markdown"], "| done |"),
        (["--format", "html"], "</html>"),
    ],
)
def test_compare_writes_every_format(flags, mark, home, cli):
    done = cli("compare", "run", "sweep", *flags)
    assert done.code == 0, done.err
    assert mark in done.out


@pytest.mark.parametrize("folder", ["run", "run/model"])
def test_verify_passes_the_stored_model(folder, home, cli):
    done = cli("verify", folder, "--source", "source", "--engine", "vllm", "--gpu", "mi355x", "--tp", "1", "--json")
    assert done.code == 0, done.out + done.err
    assert_holds(json.loads(done.out), {"ok": True, "faults": [], "quantized_layers": 13})


def test_verify_exits_with_3_once_the_stored_model_is_damaged(home, cli):
    damaged = "model.layers.1.self_attn.q_proj.weight_scale"
    edit_tensors(home / "run/model", lambda tensors: tensors.pop(damaged))
    done = cli("verify", "run", "--source", "source", "--json")
    report = json.loads(done.out)
    assert (done.code, report["ok"]) == (3, False)
    assert report["faults"][0].keys() >= {"where", "message", "fix"}
    assert "model.layers.1.self_attn.q_proj" in done.out


def test_inspect_describes_the_stored_model(home, cli):
    done = cli("inspect", "run", "--json")
    assert done.code == 0, done.err
    summary = json.loads(done.out)
    expected = {
        "format": "safetensors",
        "architecture": "LlamaForCausalLM",
        "parameters": sum(tensor.numel() for tensor in tensors_in(home / "source").values()),
        "layers": 2,
        "context": 512,
        "embedding_size": 64,
        "vocabulary_size": 320,
    }
    assert_holds(summary, expected)
    assert summary.keys() >= {"name", "bits_per_weight", "size_bytes", "metadata"}
    assert summary["tensors"][0].keys() >= {"pattern", "dtype", "shape", "count", "bytes"}
    assert "ptpc_fp8" in summary["quantization"]
    assert "LlamaForCausalLM" in cli("inspect", "run/model").out


@pytest.mark.slow
def test_evaluate_measures_a_moved_run_again_and_keeps_its_model(home, cli):
    before = result_in(home / "run")
    recipe = recipe_in(home / "run")
    moved = shutil.move(home / "run", home / "moved")
    weights = {file: file.read_bytes() for file in moved.glob("model/*.safetensors")}
    # With the figures gone, only a new measurement can bring them back.
    (moved / "result.json").write_text(json.dumps(before | {"fidelity": {}, "recovery": []}))

    done = cli("evaluate", "moved", "task_dir=tasks")

    assert done.code == 0, done.err
    after = result_in(moved)
    assert_same_measurements(after, before)
    assert after["model_path"] == str(moved / "model")
    assert after["layer_errors"] == before["layer_errors"]
    assert_holds(recipe_in(moved), recipe)
    assert {file: file.read_bytes() for file in moved.glob("model/*.safetensors")} == weights


@pytest.mark.slow
def test_a_runs_recipe_gives_the_same_bytes_by_the_command_in_its_first_line(home, cli, monkeypatch):
    monkeypatch.chdir(home / "run")
    first_line = (home / "run/recipe.yaml").read_text().splitlines()[0]
    words = first_line.removeprefix("# hyperquant ").split()

    done = cli(*words, f"output_dir={home / 'again'}")

    assert done.code == 0, done.err
    assert_same_export(home / "again/model", home / "run/model")
    assert_holds(new_recipe_in(home / "again"), recipe_in(home / "run"))
    assert_same_measurements(result_in(home / "again"), result_in(home / "run"))
    assert result_in(home / "again").keys() >= result_in(home / "run").keys()
    for name in ("report.html", "hyperquant.log", "scores.json", "model/README.md", "model/tokenizer.json"):
        assert (home / "run" / name).exists()
        assert (home / "again" / name).exists()


def test_a_users_recipe_gives_the_same_bytes_from_python(home):
    overrides = ["recipe.evaluation.tasks=[]"]
    result = hyperquant.run(home / "mine/ours.yaml", "mi355x", model="source", output_dir="again", overrides=overrides)
    assert isinstance(result, hyperquant.Result)
    assert (result.status, result.recipe, result.model_path) == ("done", "ours", str(home / "again/model"))
    assert_same_export(home / "again/model", home / "run/model")
    expected = recipe_in(home / "run")
    # A gate on tasks goes with them.
    expected["evaluation"] |= {"tasks": [], "max_gap": 0.03}
    # The user's recipe sets neither, and their defaults now leave the choice to the task and the machine.
    expected["evaluation"] |= {"chat_template": None, "backend": "auto"}
    assert_holds(new_recipe_in(home / "again"), expected)


def test_a_stored_run_is_not_replaced_unasked(home, cli):
    before = bytes_in(home / "run")
    done = cli("recipe=mine/ours.yaml", "gpu=mi355x", "model=source", "task_dir=tasks", "output_dir=run")
    assert done.code == 2
    assert "overwrite=true" in done.err
    assert bytes_in(home / "run") == before


@pytest.mark.parametrize("is_of_0_2", [True, False])
def test_only_a_run_of_version_0_2_gets_no_digests_from_a_later_evaluation(is_of_0_2, home):
    """A later run has none either, if its one local file was a calibration text that it had no need to read."""
    result = read_result(home / "run")
    if not is_of_0_2:
        result = result.model_copy(update={"export_checksums": {"config.json": "0"}})
    earlier = open_recipe(home / "run", result)
    measured = SavedRecipe(earlier.recipe.model_copy(update={"digests": Digests(evaluation="abc")}), {})
    assert measured.after(earlier, has_scores=True).recipe.digests == (None if is_of_0_2 else measured.recipe.digests)
