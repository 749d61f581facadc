"""Tasks on servers: that they hold the right models, and what they are sent."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import local_server
import pytest
from local_server import serving
from plans import export_logits, source_logits

from hyperquant.evaluate import runner

pytestmark = pytest.mark.slow
TASK = ["recipe.evaluation.tasks=[pick]", "recipe.evaluation.limit=2"]


@pytest.fixture
def evaluate(quantized, task_dir, cli):
    shutil.copytree(quantized("llama", recipe="mxfp4").run_folder, "run")

    def run(source, export):
        urls = [f"source_url={source.url}", f"export_url={export.url}", "recipe.evaluation.backend=server"]
        return cli("evaluate", "run", f"task_dir={task_dir}", *TASK, "recipe.evaluation.max_gap=null", *urls)

    return run


@pytest.mark.parametrize("tells_by", ["its address", "its folder", "its predictions"])
def test_a_server_of_the_source_is_refused_as_the_export(tells_by, evaluate, model):
    logits = partial(source_logits, model())
    before = Path("run/result.json").read_bytes()
    root = str(model()) if tells_by == "its folder" else None
    with serving(logits=logits) as source, serving(root=root, logits=logits) as other:
        done = evaluate(source, source if tells_by == "its address" else other)
    assert (done.code, "export_url" in done.err) == (2, True), done.err
    assert Path("run/result.json").read_bytes() == before


@pytest.mark.parametrize("mistake", ["swapped", "another model"])
def test_servers_of_other_models_are_refused(mistake, evaluate, quantized, model):
    logits = [partial(export_logits, quantized("llama", recipe="mxfp4")), partial(source_logits, model())]
    if mistake == "another model":
        logits = [logits[1], partial(source_logits, model(initializer_range=0.3))]
    with serving(logits=logits[0]) as source, serving(logits=logits[1]) as export:
        done = evaluate(source, export)
    assert (done.code, "export_url" in done.err) == (2, True), done.err


def test_an_export_under_its_sources_name_is_scored_and_gets_only_our_own_key(evaluate, quantized, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another")
    monkeypatch.setenv("HYPERQUANT_API_KEY", "ours")
    of_export = partial(export_logits, quantized("llama", recipe="mxfp4"))
    with serving(logits=partial(source_logits, model())) as source, serving(str(model()), logits=of_export) as export:
        done = evaluate(source, export)
    assert done.code == 0, done.err
    assert json.loads(Path("run/result.json").read_text())["recovery"][0]["samples"] == 2
    for headers in (*source.headers_seen, *export.headers_seen):
        assert ("Bearer ours" in headers, "meant-for-another" in headers) == (True, False)


def test_an_export_that_vllm_cannot_load_fails_and_was_given_the_printed_flags(model, text, task_dir, cli, monkeypatch):
    Path("vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{local_server.__file__}" "$@"\n')
    Path("vllm").chmod(0o755)
    # This machine is taken for the GPU that the job names.
    monkeypatch.setattr(runner, "why_not_vllm", lambda _plan, _devices: None)
    monkeypatch.setattr(runner, "on_this_machine", lambda request, _devices: request)
    words = ["recipe=mxfp4_moe", "gpu=h100", f"model={model('qwen3_moe')}", *text, "engine_path=./vllm"]
    done = cli(*words, f"task_dir={task_dir}", *TASK, "output_dir=run")
    result = json.loads(Path("run/result.json").read_text())
    assert (done.code, result["recovery"], "cannot be loaded" in done.err) == (3, [], True), done.err
    flags = result["serve_command"].partition(result["model_path"])[2]
    assert "--moe-backend" in flags
    assert flags in Path("served").read_text().splitlines()[-1]
