"""Several processes share one job."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import COMMAND, bytes_in, tensors_in
from plans import plan_of

from hyperquant.config.compose import request_from
from hyperquant.core.errors import RequestError
from hyperquant.core.run_files import read_result
from hyperquant.formats.one_pass import OnePass
from hyperquant.jobs.launch import place_in_launcher
from hyperquant.quantize import shares
from hyperquant.runtime.workers import Workers

RESUMED = "Going on from an earlier run"
LONG = pytest.mark.long


@pytest.fixture
def job(model, text, tmp_path, monkeypatch):
    """Three batches of a model with experts, Mamba and attention. The cache, which would spare the passes, is off."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "file" / "cache"))
    source = model("granitemoehybrid")
    return ["gpu=mi355x", f"model={source}", *text, "recipe.calibration.batch_size=3", "allow_emulated=true"]


def weights_in(run):
    return {name: data for name, data in bytes_in(Path(run, "model")).items() if name != "README.md"}


def other_workers():
    return [child for child in psutil.Process().children() if "hyperquant.jobs.worker" in child.cmdline()]


@pytest.mark.slow
def test_a_dead_worker_ends_the_job_and_one_worker_finishes_it_with_the_same_bytes(job, cli, monkeypatch):
    words = [*job, "recipe=fp8", "recipe.layers={experts:nvfp4}"]
    save = OnePass._save

    def save_and_kill(*args, **kwargs):
        save(*args, **kwargs)
        [worker] = other_workers()
        worker.send_signal(signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(OnePass, "_save", save_and_kill)
        done = cli(*words, "output_dir=run", "workers=2")
    assert done.code == 3
    assert "Worker 1 was killed by signal 9" in done.err
    assert RESUMED in cli(*words, "output_dir=run").err
    cli(*words, "output_dir=alone")
    assert weights_in("run") == weights_in("alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["mxfp4_tuned", pytest.param("int4_gptq", marks=LONG), pytest.param("nvfp4_tuned", marks=LONG)]
)
def test_with_algorithms_two_workers_are_as_accurate_as_one(recipe, job, cli):
    for workers in (1, 2):
        assert cli(*job, f"recipe={recipe}", f"output_dir={workers}", f"workers={workers}").code == 0
    one, two = read_result(Path("1")), read_result(Path("2"))
    assert two.fidelity.kl == pytest.approx(one.fidelity.kl, rel=0.25)
    assert two.layer_errors == pytest.approx(one.layer_errors, rel=0.1)
    assert two.warnings == one.warnings
    assert other_workers() == []


@LONG
def test_two_workers_guard_the_sinks_as_one_does(job, model, cli, monkeypatch):
    monkeypatch.setattr("hyperquant.text.openers.opening_tokens", lambda _: [])
    words = [*job, f"model={model('qwen3_moe')}", "recipe=mxfp4_moe_tuned", "recipe.scheme=mxfp4"]
    for workers in (1, 2):
        assert cli(*words, f"output_dir={workers}", f"workers={workers}").code == 0
    one, two = read_result(Path("1")), read_result(Path("2"))
    assert two.calibration.sink_samples > 20
    assert two.layer_errors == pytest.approx(one.layer_errors, rel=0.1)
    norm = "model.layers.0.post_attention_layernorm.weight"
    torch.testing.assert_close(tensors_in(two.model_path)[norm], tensors_in(one.model_path)[norm], rtol=0.02, atol=0)


@LONG
@pytest.mark.parametrize("recipe", ["fp8", "mxfp4", "nf4 gpu=a100 recipe.exclude_layers=[*experts*]"])
def test_three_workers_go_on_from_one_and_give_its_bytes(recipe, job, cli, monkeypatch):
    words = [*job, *f"recipe={recipe}".split()]
    cli(*words, "output_dir=alone")
    save = OnePass._save

    def save_and_stop(*args, **kwargs):
        save(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OnePass, "_save", save_and_stop)
        cli(*words, "output_dir=run")
    done = cli(*words, "output_dir=run", "workers=3")
    assert (done.code, RESUMED in done.err) == (0, True)
    assert weights_in("run") == weights_in("alone")
    assert read_result(Path("run")).layer_errors == read_result(Path("alone")).layer_errors


@LONG
def test_under_torchrun_the_processes_share_one_job(job, cli):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [*torchrun, f"--master-port={port}", "-m", "hyperquant", *job, "recipe=fp8", "output_dir=run"]
    done = subprocess.run(words, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"Serve:") == 1
    cli(*job, "recipe=fp8", "output_dir=alone")
    assert weights_in("run") == weights_in("alone")


@LONG
def test_slurms_tasks_share_one_job(job, cli):
    tasks = []
    for rank in "01":
        slurm = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "PROCID": rank, "LOCALID": rank}
        variables = os.environ | {f"SLURM_{key}": value for key, value in slurm.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
        tasks.append(subprocess.Popen([*COMMAND, *job, "recipe=fp8", "output_dir=run", "workers=2"], env=variables))
    assert [task.wait() for task in tasks] == [0, 0]
    cli(*job, "recipe=fp8", "output_dir=alone")
    assert weights_in("run") == weights_in("alone")


def test_a_launchers_processes_keep_their_own_jobs_unless_asked(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert place_in_launcher(request_from(["recipe=fp8", "gpu=h100"])) is None
    assert place_in_launcher(request_from(["recipe=fp8", "gpu=h100", "workers=4"])).rank == 3
    with pytest.raises(RequestError, match="Use workers=4"):
        place_in_launcher(request_from(["recipe=fp8", "gpu=h100", "workers=2"]))


@pytest.mark.parametrize(
    ("words", "part"),
    [("recipe=int4_awq", "awq"), ("recipe=gguf_q8_0", "GGUF"), ("quantize=int8 recipe.export.format=onnx", "ONNX")],
)
def test_the_plan_says_what_workers_cannot_share(words, part, plan, model):
    answer = plan(*words.split(), "gpu=cpu", f"model={model()}", "workers=2")
    assert f"Workers cannot share {part}, so one of them does the whole job." in answer["warnings"]


@pytest.mark.parametrize("may_cut", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_every_sample_goes_to_one_worker(count, may_cut):
    batches = [[[0], [1], [2]], [[3], [4], [5]], [[6], [7], [8]], [[9]]]
    taken = []
    for rank in range(count):
        share = shares.SampleShare(batches, Workers(rank, count), may_cut)
        assert [part.tolist() for part in share.take(list(map(torch.tensor, batches)), "cpu")] == share.batches
        assert may_cut or all(batch in batches for batch in share.batches)
        for batch in share.batches:
            taken += batch
    assert sorted(taken) == [[number] for number in range(10)]


def test_workers_get_as_many_tokens_each_from_batches_of_unequal_size():
    batches = [[[0] * 8] * 4, [[0] * 8], [[0] * 6] * 2, [[0] * 4] * 3]
    for rank in range(2):
        share = shares.SampleShare(batches, Workers(rank, 2), may_cut=False)
        assert sum(len(batch) * len(batch[0]) for batch in share.batches) == 32


@pytest.mark.parametrize(("scheme", "owners_of_experts"), [("fp8", 3), ("nvfp4", 1)])
def test_layers_that_share_a_scale_have_one_owner(scheme, owners_of_experts, model):
    plan = plan_of(model("granitemoe"), "recipe=fp8", f"recipe.scheme={scheme}", "allow_emulated=true")
    schemes = {layer: scheme for layer in plan.selection.schemes if layer.block == 0}
    owners = shares.owners_of(schemes, Workers(0, 3))
    assert len({rank for layer, rank in owners.items() if layer.projection in ("q", "k", "v")}) == 1
    assert len({rank for layer, rank in owners.items() if layer.expert}) == owners_of_experts


@pytest.mark.slow
def test_experts_in_small_groups_get_the_weights_that_they_get_together(job, cli, monkeypatch):
    cli(*job, "recipe=int4_gptq", "output_dir=together")
    monkeypatch.setattr(shares, "free_bytes", lambda _: 1)
    plan = plan_of(job[1].removeprefix("model="), "recipe=int4_gptq")
    layers = [layer for layer in plan.selection.schemes if layer.block == 0]
    groups = shares.in_groups(plan, layers, Workers(), torch.device("cpu"))
    assert len(groups) == len({layer.parent for layer in layers if layer.expert}) + 1
    cli(*job, "recipe=int4_gptq", "output_dir=apart")
    assert weights_in("apart") == weights_in("together")
