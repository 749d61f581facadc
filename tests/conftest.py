import contextlib
import gc
import itertools
import json
import os
from functools import cache
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings
from own_tasks import write_tasks

import hyperquant
from hyperquant.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# This must run before pytest's own hook, which applies `-m`.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow every test that asks for a quantized model, and as a guard one case of each that is left out."""
    guarded = set()
    for item in items:
        if "quantized" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        is_left_out = item.get_closest_marker("long") or item.get_closest_marker("engines")
        if is_left_out and item.function not in guarded:
            guarded.add(item.function)
            item.add_marker(pytest.mark.guard)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    os.environ["HYPERQUANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Tiny models gain nothing from threads, and the tests run side by side.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Every job collects garbage, which would otherwise walk all that torch, Quark and lm-eval have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("llama") is the folder of a tiny model, which tests must not change."""

    @cache
    def make(model_type="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(model_type), model_type, **changes)

    return make


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """The overrides that calibrate and evaluate on small local files."""
    folder = tmp_path_factory.mktemp("text")
    for seed, name in enumerate(("calibration", "evaluation")):
        rows = (json.dumps({"text": sentence}) for sentence in tiny.sentences(8, seed))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    return [
        f"recipe.calibration.dataset={folder}/calibration.jsonl",
        "recipe.calibration.samples=8",
        f"recipe.evaluation.text={folder}/evaluation.jsonl",
        "recipe.evaluation.samples=4",
    ]


@pytest.fixture(scope="session")
def quantized(model, text, tmp_path_factory):
    """quantized("llama", "recipe.scheme=int8") is the result of that job, run once."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    @cache
    def run(model_type="llama", *overrides, recipe="fp8"):
        source = model(model_type) if isinstance(model_type, str) else model_type
        words = [*text, "allow_emulated=true", *overrides]
        return hyperquant.run(recipe, "mi355x", model=source, output_dir=folder / str(next(numbers)), overrides=words)

    return run


@pytest.fixture
def cli(capfd):
    """Runs the command in this process, where torch is imported already."""

    def run(*words):
        capfd.readouterr()
        code = main([str(word) for word in words])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def plan(cli):
    """plan("recipe=fp8", "gpu=t4") is what `hyperquant plan --json` prints, with the exit code under "code"."""

    def run(*words):
        done = cli("plan", *words, "--json")
        return json.loads(done.out) | {"code": done.code}

    return run


@pytest.fixture(scope="session")
def task_dir(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="session", autouse=True)
def outside_the_repository(tmp_path_factory):
    """A fixture that outlasts a test is made before that test has its own folder to work in."""
    with contextlib.chdir(tmp_path_factory.mktemp("session")):
        yield
