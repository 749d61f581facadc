"""A sweep folder from version 0.2.0 still opens, and a rerun of it does nothing twice.

A sweep knows a finished job by a key in .sweep/, a digest that covers absolute paths. So the copy that a test
works on needs the keys that the release would have written there. `released_key` is the release's formula, and
the first test holds it to the stored keys. It must never follow a change in hyperquant.
"""

import hashlib
import json
import os
import shutil

import pytest
import yaml
from helpers import bytes_in, command

WORDS = ["-m", "recipe=mine/team.yaml", "recipe.scheme=ptpc_fp8,mxfp4", "gpu=mi300x,mi355x"]
WORDS += ["task_dir=tasks", "output_dir=sweep"]


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def released_key(home, recipe):
    if recipe["revision"]:
        source = f"{recipe['model']}@{recipe['revision']}"
    else:
        source = digest({path.name: file_digest(path) for path in (home / "source").iterdir()})
    files = [file_digest(home / name) for name in ("mine/calibration.jsonl", "mine/evaluation.txt", "tasks/pick.yaml")]
    engine = "vllm"
    tp = 1
    engine_args = []
    return digest([[recipe, engine, tp, engine_args], source, files])


def finished_jobs(home):
    """The folders of the three jobs that made or share a model."""
    jobs = sorted(model.parent for model in home.glob("sweep/*/model"))
    assert len(jobs) == 3
    return jobs


def recipe_in(job):
    return yaml.safe_load((job / "recipe.yaml").read_text())


def key_file(job):
    return job.parent / ".sweep" / f"{job.name}.json"


def write_released_keys(home, **recipe_changes):
    for job in finished_jobs(home):
        key_file(job).write_text(json.dumps(released_key(home, recipe_in(job) | recipe_changes)))


def finished_work(home):
    """Every finished job's files, and when they were written: a job that is done again may write the same bytes."""
    work = {}
    for job in finished_jobs(home):
        for name, content in bytes_in(job).items():
            work[job.name, name] = (content, (job / name).stat().st_mtime_ns)
    return work


def statuses(home):
    return sorted(json.loads(file.read_text())["status"] for file in home.glob("sweep/*/result.json"))


def test_the_formula_here_gives_the_keys_that_the_release_stored(stored):
    for job in finished_jobs(stored):
        assert released_key(stored, recipe_in(job)) == json.loads(key_file(job).read_text())


def test_compare_shows_every_job(home, cli):
    rows = json.loads(cli("compare", "sweep", "--json").out)
    assert {(row["scheme"], row["gpu"]): row["status"] for row in rows} == {
        ("ptpc_fp8", "mi300x"): "done",
        ("ptpc_fp8", "mi355x"): "done",
        ("mxfp4", "mi300x"): "skipped",
        ("mxfp4", "mi355x"): "done",
    }
    (note,) = [row["note"] for row in rows if row["status"] == "skipped"]
    assert "emulated on mi300x" in note


def test_every_export_verifies(home, cli):
    for job in finished_jobs(home):
        done = cli("verify", job, "--source", "source")
        assert done.code == 0, done.out + done.err


@pytest.mark.slow
def test_a_rerun_does_nothing_twice(home, cli):
    write_released_keys(home)
    before = finished_work(home)
    (home / "sweep/report.html").unlink()

    done = cli(*WORDS, "model=source")

    assert done.code == 0, done.err
    assert finished_work(home) == before
    assert statuses(home) == ["done", "done", "done", "skipped"]
    assert (home / "sweep/report.html").exists()


@pytest.mark.slow
def test_a_rerun_on_a_hub_model_does_nothing_twice(home):
    revision = "5" * 40
    repository = home / "hub/models--example--tiny"
    shutil.copytree(home / "source", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    write_released_keys(home, model="example/tiny", revision=revision)
    before = finished_work(home)

    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home / "hub")}
    done = command(*WORDS, "model=example/tiny", env=offline)

    assert done.returncode == 0, done.stderr
    assert finished_work(home) == before


@pytest.mark.slow
def test_a_new_gpu_shares_a_stored_export(home, cli):
    write_released_keys(home)

    done = cli(*WORDS, "model=source", "gpu=mi300x,mi355x,mi350x")

    assert done.code == 0, done.err
    added = list(home.glob("sweep/*mi350x*/result.json"))
    assert len(added) == 2
    for file in added:
        assert json.loads(file.read_text())["shares_export_with"].startswith(str(home / "sweep"))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["mine/evaluation.txt", "source/LICENSE"])
def test_a_rerun_on_changed_inputs_refuses_and_keeps_the_stored_results(file, home, cli):
    write_released_keys(home)
    before = finished_work(home)
    (home / file).write_text("The mill has a new wheel.\n")

    done = cli(*WORDS, "model=source")

    assert done.code == 2
    assert "overwrite=true" in done.err
    assert finished_work(home) == before
