"""What `hyperquant doctor` finds on a machine."""

import json
import os

import pytest
from helpers import ROOT, command

from hyperquant.jobs.doctor import torch_findings
from hyperquant.planning.machine import matching_profile


def statuses(**variables):
    done = command("doctor", "--json", env=os.environ | variables)
    return done.returncode, {finding["subject"]: finding for finding in json.loads(done.stdout)}


@pytest.mark.slow
@pytest.mark.long
def test_this_machine_is_sound():
    code, found = statuses()
    assert code == 0
    assert {found[name]["status"] for name in ("Python", "torch", "amd-quark", "transformers", "C++ compiler")} == {
        "ok"
    }


@pytest.mark.slow
def test_it_survives_a_torch_that_crashes_and_no_compiler(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("import os; os.abort()")
    code, found = statuses(PYTHONPATH=f"{tmp_path}/broken{os.pathsep}{ROOT}", CXX="no-such-compiler")
    assert code == 3
    assert all(found[name]["status"] == "problem" and found[name]["fix"] for name in ("torch", "C++ compiler"))


@pytest.mark.parametrize(
    ("name", "arch", "gib", "profile"),
    [
        ("AMD Instinct MI308X", "gfx942", 192, "mi308x"),
        ("AMD Radeon Graphics", "gfx942", 255, "mi325x"),
        ("AMD Radeon RX 7900 XTX", "gfx1100", 24, "rx7900xtx"),
        ("Tesla T4", "sm75", 14.6, "t4"),
        ("NVIDIA A10G", "sm86", 22, None),
    ],
)
def test_a_gpu_finds_its_profile(name, arch, gib, profile):
    assert matching_profile(name, arch, gib * 2**30) == profile


def test_a_busy_gpu_is_a_problem():
    gpu = {"name": "AMD Instinct MI300X", "arch": "gfx942", "free": 10**9, "total": 192 * 2**30}
    build, busy = torch_findings({"version": "2.13.0", "rocm": "7.2", "cuda": None, "gpus": [gpu]})
    assert "ROCm 7.2" in build.detail
    assert (busy.status, "gpu=mi300x" in busy.detail) == ("problem", True)


def test_a_log_with_no_known_error_is_null_in_json(cli, tmp_path):
    (tmp_path / "quiet.log").write_text("All is well.")
    assert json.loads(cli("doctor", "quiet.log", "--json").out) is None
