"""A job leaves its caller's process as it was, and outlives a reader that has left."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import COMMAND, bytes_in

import hyperquant

pytestmark = pytest.mark.slow

CALLER = """
import csv, gc, random, sys
import numpy, torch
import hyperquant

def state():
    seeds = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    collector = gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()
    return seeds, collector, csv.field_size_limit(), torch.get_default_dtype(), torch.is_grad_enabled()

gc.disable()
csv.field_size_limit(12345)
torch.set_default_dtype(torch.float64)
before = state()
hyperquant.run("fp8", "mi355x", model=sys.argv[1], output_dir="run", overrides=sys.argv[2:])
assert state() == before, (state()[1:], before[1:])
"""


@pytest.mark.long
def test_the_callers_settings_stay_and_do_not_reach_the_export(model, text, task_dir, quantized):
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick]", "recipe.evaluation.limit=4"]
    done = subprocess.run([sys.executable, "-c", CALLER, model(), *text, *tasks], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shard = "model-00001-of-00003.safetensors"
    assert bytes_in("run/model")[shard] == bytes_in(quantized().model_path)[shard]


def test_three_threads_get_the_models_that_they_ask_for(model, text, quantized):
    def run(recipe):
        words = [*text, "allow_emulated=true"]
        return hyperquant.run(recipe, "mi355x", model=source, output_dir=recipe, overrides=words)

    source = model()  # Threads that each made it would draw from one random number generator.
    recipes = ["ptpc_fp8", "ptpc_int8", "mxfp4"]
    stdout = os.fstat(1)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, recipes))
    assert os.path.samestat(stdout, os.fstat(1))
    for recipe, result in zip(recipes, results, strict=True):
        assert result.scheme == recipe
        alone = quantized("llama", recipe=recipe)
        assert (result.export_checksums, result.fidelity) == (alone.export_checksums, alone.fidelity)


def with_no_reader(*words):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe:
        return subprocess.run([*COMMAND, *words], stdout=pipe, stderr=pipe, check=False).returncode


@pytest.mark.parametrize(
    ("words", "code"),
    [("list", 0), ("--help", 0), ("plan gpu=t4 params=7b --json", 0), ("plan recipe=fp8 gpu=t4 params=7b", 2)],
)
def test_a_closed_pipe_leaves_the_exit_code_as_it_is(words, code):
    assert with_no_reader(*words.split()) == code


@pytest.mark.long
def test_a_job_goes_on_after_its_pipe_has_closed(model, text):
    assert with_no_reader("recipe=ptpc_fp8", "gpu=mi355x", f"model={model()}", *text, "output_dir=run") == 0
    assert Path("run/model/config.json").exists()
