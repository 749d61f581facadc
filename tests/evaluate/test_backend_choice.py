"""Where `backend: auto` runs the tasks, and in what batches."""

from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from plans import plan_of

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.evaluate.runner import why_not_vllm
from hyperquant.jobs.planner import judge
from hyperquant.planning.evaluation import prompt_bytes, scan_bytes, task_batch_size
from hyperquant.runtime.devices import Devices, choose_devices

GIB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    """gpus("NVIDIA H100", 9, 0, 80) is such a machine, as far as torch describes it."""

    def make(name, major, minor, gib, numbers=(0,)):
        found = SimpleNamespace(name=name, major=major, minor=minor, total_memory=int(gib * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _gpu: found)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _gpu: name)
        monkeypatch.setattr(torch.version, "hip", None)
        return Devices(tuple(torch.device("cuda", number) for number in numbers))

    return make


@pytest.fixture
def vllm():
    Path("vllm").touch(0o755)
    return "engine_path=./vllm"


def test_vllm_is_chosen_only_where_it_can_serve_both_models(model, gpus, vllm):
    plan = plan_of(model(), "recipe=fp8", vllm)
    h100 = ("NVIDIA H100", 9, 0, 80)
    assert why_not_vllm(plan, gpus(*h100)) is None
    assert "CPU" in why_not_vllm(plan, choose_devices("cpu"))
    assert "cuda:2" in why_not_vllm(plan, gpus(*h100, numbers=[2]))
    assert "on t4" in why_not_vllm(plan, gpus("Tesla T4", 7, 5, 15))
    assert "No GPU profile" in why_not_vllm(plan, gpus("Tesla K80", 3, 7, 12))
    assert "no program" in why_not_vllm(plan_of(model(), "recipe=fp8", "engine_path=./absent"), gpus(*h100))
    assert "another engine" in why_not_vllm(plan_of(model(), "recipe=fp8", "engine=sglang", vllm), gpus(*h100))
    for_two = plan_of(model(), "recipe=fp8", "tp=2", vllm)
    assert "tp=2" in why_not_vllm(for_two, gpus(*h100))
    assert why_not_vllm(for_two, gpus(*h100, numbers=[0, 1])) is None


def test_vllm_is_not_chosen_where_only_the_export_fits(gpus, vllm):
    plan = judge(request_from(["recipe=fp8", "gpu=mi355x", "params=50b", "context=2048", vllm])).plan
    assert "The source does not fit h100" in why_not_vllm(plan, gpus("NVIDIA H100", 9, 0, 80))
    assert why_not_vllm(plan, gpus("NVIDIA H200", 9, 0, 141)) is None


def test_a_gpus_profile_has_the_memory_that_it_really_has(gpus):
    profile = gpus("NVIDIA H100 NVL", 9, 0, 93).profile()
    assert (profile.name, profile.memory_gb, profile.reserved_share) == ("h100", 93, 0)
    assert profile.features == next(gpu for gpu in catalog.gpus() if gpu.name == "h100").features


def test_the_batch_is_the_largest_power_of_two_that_fits_beside_the_weights(model):
    plan = plan_of(model(), "recipe=fp8")
    for prompts, expected in ((0.5, 1), (3.9, 2), (4.1, 4), (40, 32), (1000, 64)):
        for gpus in (1, 4):
            memory = (plan.source.tensor_bytes / gpus + prompts * prompt_bytes(plan)) / 0.9
            assert task_batch_size(plan, memory, gpus) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("chunk", "states"), [(256, 128), (64, 32)])
def test_the_plan_counts_what_mambas_scan_holds(chunk, states, model):
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import mamba2_chunk_scan

    plan = plan_of(model("granitemoehybrid", mamba_d_state=states, mamba_chunk_size=chunk), "recipe=fp8")
    heads, width, tokens = plan.source.setting("mamba_n_heads"), plan.source.setting("mamba_d_head"), 512
    inputs = [torch.rand(1, tokens, heads, width), torch.rand(1, tokens, heads), -torch.rand(heads)]
    inputs += [torch.rand(1, tokens, 1, states)] * 2
    with torch.profiler.profile(profile_memory=True) as profile:
        mamba2_chunk_scan(*inputs, chunk, D=torch.ones(heads))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 0.7 * peak < tokens * scan_bytes(plan) < 1.5 * peak
    assert prompt_bytes(plan) > 1024 * scan_bytes(plan)
