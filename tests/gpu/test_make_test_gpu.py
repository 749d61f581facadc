"""The two programs behind `make test-gpu`."""

import sys
from pathlib import Path

import gpu_check
import gpu_install
import pytest
import torch
from stand_in_device import stand_in_gpus

from hyperquant.quantize.quark_adapter import rounding


def report_of(model, *checks):
    code = gpu_check.main(["--report", "report.txt", "--model", str(model), "--only", *checks])
    return code, Path("report.txt").read_text()


def test_with_no_gpu_the_checks_fail(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    code, report = report_of("any", "fp8_block")
    assert (code, report[:7]) == (1, "No GPU:")


@pytest.mark.slow
def test_the_report_names_a_failures_cause_and_goes_on(monkeypatch):
    monkeypatch.setattr(rounding, "never_one", lambda scale: scale * torch.ones(1))
    with stand_in_gpus():
        code, report = report_of("any", "fp8 with KV scales", "two workers, fp8")
    assert code == 1
    for part in (
        f"torch {torch.__version__}",
        "GPU 0: Stand-in GPU",
        "found cuda:0 and cpu",
        "quark_adapter/rounding.py:",
    ):
        assert part in report
    assert report.endswith("skipped: it needs two GPUs\n\nChecks that failed: 1\n")


@pytest.mark.long
def test_a_job_that_is_verified_but_worse_on_the_gpu_fails(model, monkeypatch):
    round_layers = rounding.round_layers

    def clip_inputs_on_a_gpu(schemes, weights, ranges, *rest):
        if any(weight.is_cuda for weight in weights.values()):
            ranges = {layer: seen / 8 for layer, seen in ranges.items()}
        return round_layers(schemes, weights, ranges, *rest)

    monkeypatch.setattr(rounding, "round_layers", clip_inputs_on_a_gpu)
    with stand_in_gpus():
        code, report = report_of(model(), "fp8 with KV scales", "real model, int4_gptq")
    assert code == 1
    assert "The KL divergences are far apart" in report
    assert "real model, int4_gptq    ok: the CPU's bytes" in report


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no driver, until the file `amd` or `nvidia` is made. It lists what pip is asked to install."""
    installs = []
    monkeypatch.setattr(gpu_install, "ROCM_DRIVER", tmp_path / "amd")
    monkeypatch.setattr(gpu_install, "OTHER_DRIVERS", (tmp_path / "nvidia",))
    monkeypatch.setattr(gpu_install, "install_hyperquant", lambda _venv, keep_torch: installs.append(keep_torch))
    return installs


def test_with_no_gpu_nothing_is_installed(machine):
    with pytest.raises(SystemExit, match="No GPU"):
        gpu_install.main(Path("venv"))
    assert not Path("venv").exists()


@pytest.mark.parametrize(("driver", "installs", "cause"), [("amd", [], "ROCm build"), ("nvidia", [False], "too new")])
def test_it_says_how_to_get_a_torch_that_sees_the_gpu(driver, installs, cause, machine, monkeypatch):
    Path(driver).touch()
    Path("venv/bin").mkdir(parents=True)
    Path("venv/bin/python").symlink_to(sys.executable)
    monkeypatch.setattr(gpu_install, "folder_of_a_gpus_torch", lambda _python: None)
    with pytest.raises(SystemExit, match=f"(?s){cause}.*venv/bin/pip install"):
        gpu_install.main(Path("venv"))
    assert machine == installs


@pytest.mark.long
def test_it_keeps_the_torch_of_a_container(machine, monkeypatch):
    Path("amd").touch()
    monkeypatch.setattr(
        gpu_install, "_FOLDER_OF_A_GPUS_TORCH", gpu_install._FOLDER_OF_A_GPUS_TORCH.replace("assert ", "")
    )
    gpu_install.main(Path("venv"))
    assert machine == [True]
    assert gpu_install.folder_of_a_gpus_torch("venv/bin/python") == str(Path(torch.__file__).parent.parent)
