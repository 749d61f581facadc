"""A machine with a GPU and no compiler for it is told what to install."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from hyperquant import RequestError
from hyperquant.jobs.doctor import torch_findings
from hyperquant.planning import machine
from hyperquant.quantize.quark_adapter.startup import import_quark
from hyperquant.runtime.devices import missing_gpu_compiler, unused_gpu_warning


@pytest.mark.parametrize(
    ("cuda", "hip", "variable", "compiler", "package"),
    [("13.0", None, "CUDA_HOME", "nvcc", "cuda-toolkit-13-0"), (None, "7.2.5-ab", "ROCM_HOME", "hipcc", "ROCm 7.2 ")],
)
def test_a_missing_compiler_is_named_before_quark_is_imported(cuda, hip, variable, compiler, package, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cpp_extension, variable, None)
    assert missing_gpu_compiler() is None

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delitem(sys.modules, "quark.torch")
    with pytest.raises(RequestError, match=compiler) as raised:
        import_quark()
    assert package in raised.value.problems[0].fix

    # A container with only the runtime has the folder, but no compiler in it.
    Path("toolkit/bin").mkdir(parents=True)
    monkeypatch.setattr(cpp_extension, variable, "toolkit")
    assert missing_gpu_compiler().where == compiler
    Path("toolkit/bin", compiler).touch()
    assert missing_gpu_compiler() is None


def test_the_doctor_names_the_missing_compiler():
    probed = {"version": "2.13.0", "rocm": None, "cuda": "13.0", "gpus": [], "no_compiler": ["nvcc", "Install it."]}
    *_, finding = torch_findings(probed)
    assert (finding.subject, finding.status, finding.fix) == ("nvcc", "problem", "Install it.")


def test_a_gpu_that_torch_is_not_built_for_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(machine, "DRIVERS", {"rocm": ("ROCm", Path("kfd"))})
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert unused_gpu_warning("auto") is None
    Path("kfd").touch()
    assert "ROCm driver" in unused_gpu_warning("auto")
    assert unused_gpu_warning("cpu") is None
