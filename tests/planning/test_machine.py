"""Finding this machine's GPUs without torch, from files and a program that answer as the drivers' do."""

import pytest

from hyperquant.planning import machine
from hyperquant.planning.machine import this_machine

GIB = 2**30


@pytest.fixture(autouse=True)
def no_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(machine, "DRIVERS", {"rocm": ("ROCm", tmp_path / "driver")})
    monkeypatch.setattr(machine, "_DRIVER_OF_WSL", tmp_path / "dxg")
    monkeypatch.setattr(machine.metadata, "version", lambda _: "2.9.0+rocm7.0")
    for variable in machine.HIDING_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def amd(tmp_path):
    """A CPU, a GPU of another container, and two GPUs."""
    (tmp_path / "driver").touch()
    (tmp_path / "nodes/1").mkdir(parents=True)
    for number, cores, gib in [(0, 0, 512), (2, 1216, 192), (3, 416, 64)]:
        node = tmp_path / f"nodes/{number}"
        (node / "mem_banks/0").mkdir(parents=True)
        (node / "properties").write_text(f"cpu_cores_count 0\nsimd_count {cores}\n")
        (node / "mem_banks/0/properties").write_text(f"heap_type 1\nsize_in_bytes {gib * GIB}\n")


@pytest.mark.parametrize(
    ("device", "visible", "uses_gpu", "gib"),
    [
        ("auto", None, True, [192, 64]),
        ("cuda:1", None, True, [64]),
        ("cuda:0", "1", True, [64]),
        ("all", "GPU-8f2c", True, []),
        ("auto", "", False, []),
        ("cpu", None, False, []),
    ],
)
def test_the_gpus_are_those_that_the_job_would_use(device, visible, uses_gpu, gib, amd, monkeypatch):
    if visible is not None:
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", visible)
    found = this_machine(device)
    assert (found.uses_gpu, [size // GIB for size in found.gpus]) == (uses_gpu, gib)


def test_a_cpu_build_of_torch_uses_no_gpu(amd, monkeypatch):
    monkeypatch.setattr(machine.metadata, "version", lambda _: "2.9.0+cpu")
    assert not this_machine("auto").uses_gpu


@pytest.mark.parametrize(
    ("script", "gpus"), [("echo 81920; echo 24576", (80 * GIB, 24 * GIB)), ("echo '[N/A]'", ()), ("exit 9", ())]
)
def test_nvidias_program_gives_the_sizes_or_they_are_unknown(script, gpus, tmp_path):
    (tmp_path / "driver").touch()
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    found = this_machine("auto")
    assert (found.uses_gpu, found.gpus) == (True, gpus)
