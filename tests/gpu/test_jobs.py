"""Whole jobs on stand-in GPUs. Those compute as the CPU does, so a job must give the CPU's very bytes."""

import psutil
import pytest
import torch
from gpu_check import JOBS_FOR_TWO_GPUS, LONGER_JOBS, QUICK_JOBS, Job, compare, run_job
from stand_in_device import stand_in_gpus
from tiny_families import FAMILIES, save_family

from hyperquant.config import catalog
from hyperquant.core.errors import RequestError, RunError
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.workers import Workers

pytestmark = pytest.mark.slow
LONG = pytest.mark.long
JOBS = QUICK_JOBS | LONGER_JOBS | JOBS_FOR_TWO_GPUS
# vLLM loads no dense layer in these, so their jobs are refused.
NOT_SERVED = ("uint4_wo_per_channel", "int4_wo_per_channel", "int4_wa_64", "int4_fp8", "amdfp4", "amdfp4_g32")
NOT_SERVED += ("fp8_wo_per_channel", "int8_wo_128", "int8_wo_per_channel", "int4_128_fp8")  # From this format.


def require_the_cpus_result(job, folder, source):
    with stand_in_gpus(2):
        found = compare(job, folder / "runs", source)
    # Workers add up their Hessians in another order.
    if job.workers == 1 or job.recipe == "fp8":
        assert found.same_bytes
        assert found.gpu_kl == pytest.approx(found.cpu_kl, rel=0.01)


@pytest.mark.parametrize("name", QUICK_JOBS)
def test_a_job_is_made_verified_and_measured_on_the_gpu(name, model, tmp_path):
    job = JOBS[name]
    source = model(job.model)
    if job.model == "llama" and not job.is_resumed:
        source = model(num_hidden_layers=1)
    with stand_in_gpus() as gpus:
        result = run_job(job, tmp_path / "gpu", source)
    assert 0 < result.fidelity.kl < 0.1
    assert result.losses.groups, result.losses.unavailable
    assert gpus.calls["linear"] > 0


@LONG
@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_the_cpus_result(name, model, tmp_path):
    require_the_cpus_result(JOBS[name], tmp_path, model(JOBS[name].model))


@LONG
def test_tasks_are_scored_with_the_blocks_on_two_gpus(model, task_dir, tmp_path):
    words = (f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick,write]", "recipe.evaluation.limit=4")
    with stand_in_gpus(2):
        result = run_job(Job("granitemoe", "fp8", words), tmp_path / "gpu", model("granitemoe"))
    assert {row.task for row in result.recovery} == {"pick", "write"}


@LONG
@pytest.mark.parametrize("scheme", [name for name in catalog.schemes() if name not in NOT_SERVED])
def test_every_scheme_gives_the_cpus_result(scheme, model, tmp_path):
    require_the_cpus_result(Job("llama", "fp8", (f"recipe.scheme={scheme}",)), tmp_path, model())


@LONG
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_cpus_result(family, tmp_path):
    save_family(tmp_path / "source", family)
    require_the_cpus_result(Job(family, "ptpc_fp8"), tmp_path, tmp_path / "source")


@LONG
def test_a_block_left_on_the_cpu_fails_the_job(model, tmp_path, monkeypatch):
    load_block = Skeleton.load_block

    def load_on_the_cpu(skeleton, index, values, _device=None):
        load_block(skeleton, index, values, torch.device("cpu"))

    monkeypatch.setattr(Skeleton, "load_block", load_on_the_cpu)
    with stand_in_gpus(), pytest.raises(RunError, match="Expected all tensors to be on the same device"):
        compare(Job("llama", "fp8"), tmp_path / "runs", model())


@LONG
@pytest.mark.parametrize(
    ("gpus", "device", "cause"), [(1, "auto", "needs a GPU of its own"), (2, "cuda:1", "GPU of their own number")]
)
def test_two_workers_never_share_a_gpu(gpus, device, cause, model, tmp_path, capfd):
    with stand_in_gpus(gpus), pytest.raises(RequestError, match=cause):
        compare(Job("llama", "fp8", (f"recipe.device={device}",), workers=2), tmp_path / "runs", model())
    assert "Traceback" not in capfd.readouterr().err


@LONG
def test_a_worker_that_has_ended_is_noticed_before_the_gpus_wait_for_it(model, tmp_path, monkeypatch):
    copy_from = Workers.copy_from

    def kill_and_copy(*args):
        for child in psutil.Process().children():
            if "hyperquant.jobs.worker" in child.cmdline():
                child.kill()
        return copy_from(*args)

    monkeypatch.setattr(Workers, "copy_from", kill_and_copy)
    with stand_in_gpus(2) as gpus, pytest.raises(RunError, match="Worker 1 was killed"):
        compare(Job("llama", "int4_gptq", workers=2), tmp_path / "runs", model())
    assert gpus.calls["all_reduce"] > 0
    assert gpus.calls["broadcast"] == 0
