"""Verification decodes on the GPU, seldom waits for it, and finds there what it finds on the CPU."""

import shutil
from pathlib import Path

import pytest
import torch
from gpu_check import Job, run_job
from helpers import edit_tensors
from stand_in_device import CPU, stand_in_gpus

from hyperquant.formats.checks.report import verify_contents
from hyperquant.formats.quark.contents import Contents
from hyperquant.model.folder import read_folder


def test_the_command_uses_a_gpu_and_seldom_waits_for_it(quantized, model, cli):
    export = quantized("llama").model_path
    with stand_in_gpus() as gpus:
        assert cli("verify", export, "--source", model()).code == 0
    assert gpus.calls["matmul"] == 2 * 14
    # In each of two blocks, twice for the values, and a few times for the parts of the forward pass.
    assert gpus.waits <= 2 * 10


@pytest.mark.slow
def test_a_job_on_the_cpu_leaves_the_gpu_alone(model, tmp_path):
    job = Job("llama", "fp8_block", ("recipe.device=cpu",))
    with stand_in_gpus() as gpus:
        assert run_job(job, tmp_path / "cpu", model(num_hidden_layers=1)).layer_errors
    assert gpus.bytes_taken == 0


def test_it_finds_the_same_faults(quantized, model):
    def damage(tensors):
        tensors["model.layers.0.mlp.up_proj.weight_scale"].fill_(torch.nan)
        tensors["model.layers.0.mlp.down_proj.weight"].view(torch.uint8)[3, 5] = 127
        tensors["model.layers.1.mlp.down_proj.weight_scale"].mul_(2)

    shutil.copytree(quantized("llama").model_path, "export")
    edit_tensors("export", damage)
    contents = Contents(read_folder(Path("export")), read_folder(model()))
    on_cpu = verify_contents(contents, device=CPU)
    with stand_in_gpus():
        on_gpu = verify_contents(contents)
    assert len(on_cpu.faults) == 3
    assert on_gpu.faults == on_cpu.faults
    assert on_gpu.layer_errors == pytest.approx(on_cpu.layer_errors)
