"""With --json, stdout holds one document, however the command ends."""

import json
import os
from pathlib import Path

import pytest

from hyperquant.cli import quantize
from hyperquant.cli.json_output import print_json


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def job(model, text):
    return ["recipe=ptpc_int8", "gpu=mi300x", f"model={model()}", *text, "output_dir=run", "--json"]


@pytest.mark.parametrize(
    ("words", "code", "status"),
    [
        pytest.param([], 0, "done", marks=pytest.mark.long),
        pytest.param(
            ["quantize=ptpc_int8", "recipe.evaluation.max_kl=1e-12"], 4, "gate_missed", marks=pytest.mark.slow
        ),
        (["recipe=mxfp4", "on_unsupported=skip"], 0, "skipped"),
    ],
)
def test_a_job_prints_its_result(words, code, status, job, cli):
    done = cli(*job, *words)
    assert (done.code, strictly(done.out)["status"]) == (code, status)
    assert strictly(done.out) == json.loads(Path("run/result.json").read_text())
    assert "Model: " in done.err


@pytest.mark.slow
def test_a_failure_after_the_export_names_the_model(job, cli, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("hyperquant.jobs.job.Job.advise", fail)
    done = cli(*job)
    document = strictly(done.out)
    assert (done.code, document["status"], document["reasons"][-1]["where"]) == (3, "failed", "log")
    assert Path(document["model_path"], "config.json").is_file()


@pytest.mark.parametrize(
    "words",
    [
        "",
        "recipe=fp9 gpu=t4",
        "recipe=mxfp4 gpu=t4 model=missing",
        "--no-such-flag",
        "--cfg job",
        "lisst",
        "-m recipe=fp8,fp9 gpu=t4",
        "list nothing",
        "evaluate missing",
        "bench missing",
        "verify missing",
        "compare missing",
        "doctor --no-such-flag",
        "plan recipe=fp9 gpu=t4",
    ],
)
def test_a_refusal_is_a_document_too(words, cli):
    done = cli(*words.split(), "--json")
    document = strictly(done.out)
    assert (done.code, document["status"]) == (2, "refused")
    assert document["reasons"][0]["message"] in document["error"]
    assert document["reasons"][0]["message"] in done.err


@pytest.mark.parametrize(
    ("ending", "code", "status"), [(KeyboardInterrupt, 130, "interrupted"), (OSError, 3, "failed")]
)
def test_stray_output_and_sudden_ends_leave_one_document(ending, code, status, cli, monkeypatch):
    def noisy(*_):
        print("from a library")
        os.write(1, b"from its C code")
        raise ending

    monkeypatch.setattr(quantize, "run_job", noisy)
    done = cli("recipe=fp8", "gpu=t4", "--json")
    assert (done.code, strictly(done.out)["status"]) == (code, status)
    assert "from a library" in done.err
    assert "from its C code" in done.err


def test_a_sweep_prints_each_run(model, cli):
    done = cli("-m", "recipe=mxfp4", "gpu=mi300x,mi325x", f"model={model()}", "output_dir=sweep", "--json")
    document = strictly(done.out)
    assert (done.code, document["status"]) == (0, "done")
    assert Path(document["report"]).is_file()
    assert [run["gpu"] for run in document["runs"]] == ["mi300x", "mi325x"]
    for run in document["runs"]:
        assert run["result"] == json.loads(Path(document["folder"], run["run"], "result.json").read_text())


def test_a_sweep_with_a_wrong_job_keeps_its_exit_code(model, cli):
    done = cli("-m", "recipe=mxfp4", "gpu=mi300x", f"model={model()},./missing", "--json")
    document = strictly(done.out)
    assert (done.code, document["status"]) == (2, "refused")
    assert [run["status"] for run in document["runs"]] == ["skipped", "failed"]


def test_a_plans_refusal_keeps_its_keys_and_has_the_advice(cli):
    document = strictly(cli("plan", "--recipe", "fp8", "--json").out)
    assert (document["supported"], document["warnings"], document["size"]["export_bytes"]) == (False, [], None)
    assert "KEY=VALUE, with no dashes" in document["reasons"][0]["fix"]
    assert strictly(cli("compare", "missing", "--format=JSON").out)["status"] == "refused"


def test_list_shows_the_gpus_alone(cli):
    assert list(strictly(cli("list", "gpus", "--json").out)) == ["gpus"]


def test_list(cli):
    Path("recipes").mkdir()
    Path("recipes/broken.yaml").write_text("scheme: [")
    listed = strictly(cli("list", "--json").out)
    recipes = {entry["name"]: entry for entry in listed["recipes"]}
    assert (recipes["fp8"]["scheme"], recipes["fp8"]["shipped"], recipes["fp8"]["error"]) == ("fp8", True, None)
    assert "not valid YAML" in recipes["broken"]["error"]
    gpus = {entry["name"]: entry for entry in listed["gpus"]}
    assert gpus["mi300x"]["memory_gb"] == 192
    assert "mxfp4" in set(gpus["mi355x"]["native_in_vllm"]) - set(gpus["mi300x"]["native_in_vllm"])
    assert any("llama" in family["model_types"] for family in strictly(cli("list", "models", "--json").out)["models"])


def test_numbers_that_json_lacks_become_null(capsys):
    print_json([float("nan"), float("inf")])
    assert strictly(capsys.readouterr().out) == [None, None]
