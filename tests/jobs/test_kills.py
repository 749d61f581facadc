"""A job that is killed at any moment is finished by the same command, with the same bytes."""

import json
import multiprocessing
import random
import shutil
import time
from pathlib import Path

import pytest
from helpers import bytes_in
from tqdm.std import TqdmDefaultWriteLock

from hyperquant.cli import main
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.jobs import folder

pytestmark = pytest.mark.slow


@pytest.fixture
def job(model, text):
    return ["recipe=fp8", "gpu=mi355x", f"model={model()}", *text]


def stop_at(owner, name, cli, monkeypatch, words, call=1):
    real = getattr(owner, name)
    calls = []

    def press_ctrl_c(*arguments):
        calls.append(None)
        if len(calls) >= call:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, press_ctrl_c)
        assert cli(*words).code == 130


@pytest.mark.parametrize("more", [["output_dir=run"], [], ["output_dir=run", "recipe=auto", "recipe.goal.max_kl=0.02"]])
def test_stopped_in_its_evaluation_it_goes_on_from_there(more, job, cli, monkeypatch):
    words = [*job[len(more) // 3 :], *more]
    stop_at(Evaluator, "recovery", cli, monkeypatch, words)
    done = cli(*words)
    assert (done.code, "Quantizing" in done.err) == (0, False), done.err
    (result,) = Path().glob("**/result.json")
    assert json.loads(result.read_text())["fidelity"]["kl"] > 0


@pytest.mark.parametrize("change", ["recipe.min_kv_scale=0.5", "tp=2"])
def test_another_command_does_not_take_the_stopped_runs_model(change, job, cli, monkeypatch):
    stop_at(Evaluator, "recovery", cli, monkeypatch, [*job, "output_dir=run"])
    assert cli(*job, "output_dir=run", change).code == 2


def test_a_stopped_runs_damaged_model_is_made_again_on_request(job, cli, monkeypatch):
    stop_at(Evaluator, "recovery", cli, monkeypatch, [*job, "output_dir=run"])
    Path("run/model/model-00001-of-00003.safetensors").write_bytes(b"")
    assert cli(*job, "output_dir=run").code == 2
    assert cli(*job, "output_dir=run", "overwrite=true").code == 0


@pytest.mark.parametrize("verb", [[], ["evaluate", "run"]])
def test_stopped_between_moving_the_model_and_its_result_it_goes_on(verb, job, cli, monkeypatch):
    def move_only_the_model(names, source, target):
        if source.name == ".unfinished":
            real_move([name for name in names if name == "model"], source, target)
            raise KeyboardInterrupt

    real_move = folder._move
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_move", move_only_the_model)
        patch.setattr(folder.RunFolder, "record", lambda *_: None)
        assert cli(*job, "output_dir=run").code == 130
    assert not Path("run/result.json").exists()
    assert cli(*(verb or [*job, "output_dir=run"])).code == 0


def run_forked(words):
    # A fork shares tqdm's lock with the tests, and must not be killed while it holds that.
    TqdmDefaultWriteLock.acquire = TqdmDefaultWriteLock.release = lambda *_: None
    main(words)


@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.long
def test_kills_at_random_moments(kills, job, task_dir, cli, tmp_path, monkeypatch):
    """The job is forked from this process, so that the kills fall in its work and not in its imports."""
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick]", "recipe.evaluation.limit=8"]
    words = [*job, *tasks, "recipe.algorithm=[balance,gptq]", "recipe.evaluation.max_gap=null", "output_dir=run"]
    assert cli(*words).code == 0
    expected = bytes_in("run/model")

    def start():
        shutil.rmtree("run")
        shutil.rmtree("cache")
        process = multiprocessing.get_context("fork").Process(target=run_forked, args=[words])
        process.start()
        return process

    started = time.monotonic()
    start().join()
    seconds = time.monotonic() - started
    randomness = random.Random(0)
    states = []
    while len(states) < kills:
        process = start()
        process.join(randomness.uniform(0, seconds))
        process.kill()
        process.join()
        result = Path("run/result.json")
        if not result.exists() or json.loads(result.read_text())["status"] != "done":
            states.append("evaluating" if Path("run/model").exists() else "quantizing")
            done = cli(*words)
            assert done.code == 0, done.err
        assert bytes_in("run/model") == expected
    print({state: states.count(state) for state in set(states)})
