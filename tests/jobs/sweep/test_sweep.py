"""Sweeps, through each of Hydra's launchers that needs no cluster."""

import json
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, command
from own_tasks import write_tasks

from hyperquant import RequestError
from hyperquant.jobs.sweep.grid import expand
from hyperquant.jobs.sweep.launch import _one_of


def results(folder="sweep"):
    return {file.parent.name: json.loads(file.read_text()) for file in Path(folder).glob("*/result.json")}


def statuses():
    return {name: result["status"] for name, result in results().items()}


@pytest.fixture
def sweep(model, text):
    return ["-m", f"model={model(seed=21)}", *text, "output_dir=sweep"]


@pytest.mark.slow
def test_six_jobs_give_five_results_and_a_skip_and_nothing_is_done_twice(sweep, cli, task_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    words = [*sweep, "recipe=fp8,ptpc_fp8,mxfp4", "gpu=mi300x,mi355x", f"task_dir={task_dir}"]
    words += ["recipe.evaluation.tasks=[pick]", "recipe.evaluation.max_gap=0.9"]
    done = cli(*words)
    assert done.code == 0, done.err
    assert sorted(statuses().values()) == ["done"] * 5 + ["skipped"]
    assert "mxfp4-mi300x: mxfp4 is emulated on mi300x" in done.out
    assert (done.err.count("done Quantizing"), done.err.count("Scoring the source")) == (3, 1)
    assert len([file for file in (tmp_path / "cache/hidden").iterdir() if not file.suffix]) == 1
    one, other = (Path(f"sweep/fp8-{gpu}/model/model-00001-of-00003.safetensors") for gpu in ("mi300x", "mi355x"))
    assert one.samefile(other)
    assert results()["fp8-mi355x"]["model_path"] == str(other.parent.resolve())
    assert results()["fp8-mi355x"]["recovery"] == results()["fp8-mi300x"]["recovery"] != []
    assert (done.out.count("★ For mi300x, serve"), done.out.count("★ For mi355x, serve")) == (1, 1)
    shared = results()["fp8-mi355x"]["losses"]
    assert shared["groups"] == results()["fp8-mi300x"]["losses"]["groups"] != []
    assert "fp8-mi355x/recipe.yaml gpu=mi355x" in shared["remedy"]["command"]
    assert "5 done, 1 skipped" in Path("sweep/report.html").read_text()

    # Only an engine generates answers, so these are written in.
    length = {"source": 40.0, "export": 44.0, "interval": None, "missed": False}
    faults = [{"fault": "any", "prompts": 9, "source": 0, "export": 1, "interval": [-0.2, 0.4], "missed": False}]
    answers = {"prompts": 9, "file": None, "most_tokens": 64, "backends": ["vllm", "vllm"], "pairs": []}
    answers |= {"faults": faults, "length": length}
    for file in Path("sweep").glob("fp8-*/result.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"answers": answers}))

    before = results()
    again = cli(*words, "gpu=mi300x,mi355x,h100")
    assert (again.code, "done Quantizing" in again.err, again.err.count("done Measuring fidelity")) == (0, False, 1)
    assert results()["mxfp4-h100"]["shares_export_with"]
    assert results()["fp8-h100"]["answers"] == answers
    # An H100 does not round the activations.
    assert results()["mxfp4-h100"]["fidelity"]["kl"] < 0.8 * results()["mxfp4-mi355x"]["fidelity"]["kl"]
    assert {name: results()[name] for name in before} == before

    for export in Path("sweep").glob("*-mi355x/model"):
        (export / "added.safetensors").touch()
    tampered = cli(*words).out
    assert ("★ For mi300x, serve" in tampered, "★ For mi355x, serve" in tampered) == (True, False)

    changed = cli(*words, "recipe.calibration.samples=2")
    assert changed.code == 2
    assert "overwrite=true" in changed.err
    assert {name: results()[name] for name in before if "mxfp4" not in name} == {
        n: r for n, r in before.items() if "mxfp4" not in n
    }


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_job_and_a_wrong_one_do_not_stop_the_others(sweep, cli):
    words = [*sweep, "recipe=ptpc_fp8,ptpc_int8", "gpu=mi300x", "recipe.exclude_layers=[lm_head],[typo]"]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True) as process:
        while (
            not (first := list(Path("sweep").glob("ptpc_fp8*/hyperquant.log")))
            or not psutil.Process(process.pid).children()
        ):
            assert process.poll() is None
            time.sleep(0.05)
        psutil.Process(process.pid).children()[0].kill()
        out = process.communicate()[0]
    assert (process.returncode, bool(first)) == (3, True)
    assert sorted(statuses().values()) == ["done", "failed", "failed", "failed"]
    assert "killed by SIGKILL" in out
    assert "'typo' matches no layer" in out

    again = cli(*words)
    assert (again.code, again.err.count("done Quantizing")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=parallel", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
@pytest.mark.long
def test_parallel_jobs_share_one_cache(launcher, sweep, tmp_path):
    words = [
        *sweep,
        "recipe=ptpc_fp8,ptpc_int8",
        "gpu=mi300x",
        "recipe.evaluation.text=self",
        "recipe.evaluation.seq_len=30",
    ]
    done = command(
        *words,
        *launcher,
        "recipe.evaluation.max_kl=1e-9",
        env=os.environ | {"HYPERQUANT_CACHE": str(tmp_path / "cache")},
    )
    assert done.returncode == 4, done.stderr
    assert list(statuses().values()) == ["gate_missed"] * 2
    assert sum("Sampling evaluation text" in result["seconds"] for result in results().values()) == 1


def test_each_gpu_is_given_to_one_job_at_a_time(tmp_path):
    with _one_of(["0", "1"], tmp_path) as first, _one_of(["0", "1"], tmp_path) as second:
        assert (first, second) == ("0", "1")
    with _one_of(["0", "1"], tmp_path) as again:
        assert again == "0"


def test_jobs_have_names_of_their_own():
    values = {"recipe": "fp8", "gpu": "MI300X", "model": "~/é/a=1/m,/b/m", "recipe.calibration.samples": "range(2,4)"}
    jobs = expand(values | {"quantize": "fp8, gptq", "recipe.exclude_layers": "[a,b]"})
    assert len({job.name for job in jobs}) == 4
    assert {(job.request.model, job.request.recipe.calibration.samples) for job in jobs} == {
        (model, samples) for model in ("~/é/a=1/m", "/b/m") for samples in (2, 3)
    }
    with pytest.raises(RequestError, match="over 1000"):
        expand({"recipe": "fp8", "gpu": "t4", "tp": "range(1,1000000000)"})


@pytest.mark.parametrize("word", ["recipe=fp8,fp9", "hydra/launcher=nope", "output_dir=."])
def test_a_mistake_stops_a_sweep_before_it_starts(word, sweep, cli):
    Path("mine.txt").touch()
    assert cli(*sweep, "recipe=fp8", "gpu=mi300x", word).code == 2
    assert [path.name for path in Path().iterdir()] == ["mine.txt"]


@pytest.mark.slow
@pytest.mark.long
def test_jobs_with_one_goal_each_record_the_recipe_that_was_made(sweep, cli):
    assert cli(*sweep, "recipe=auto", "gpu=mi355x", "recipe.goal.max_kl=0.002", "bench.seed=0,1").code == 0
    assert all(result["search"] for result in results().values())
    assert len({file.read_text() for file in Path("sweep").glob("*/recipe.yaml")}) == 1


@pytest.mark.slow
@pytest.mark.long
def test_jobs_that_name_other_programs_share_nothing(sweep, cli):
    assert cli(*sweep, "recipe=ptpc_fp8", "gpu=mi355x", "llamacpp_dir=old,new").code == 0
    assert [result["shares_export_with"] for result in results().values()] == [None, None]


@pytest.mark.long
def test_changed_rows_are_scored_again_on_the_same_model(model, cli):
    rows = write_tasks(Path("tasks").resolve()) / "rows.jsonl"
    words = ["-m", "recipe=ptpc_fp8", "gpu=mi300x,mi355x", f"model={model()}", "output_dir=sweep", "task_dir=tasks"]
    words += ["recipe.evaluation.text=null", "recipe.evaluation.tasks=[pick]", "recipe.evaluation.max_gap=null"]
    for count in (4, 2):
        rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:count]))
        done = cli(*words)
        assert done.code == 0, done.err
        assert [result["recovery"][0]["samples"] for result in results().values()] == [count, count]
    assert "Quantizing" not in done.err
    assert "Scoring" not in cli(*words).err
