"""What hyperquant relies on in torch beyond its public interface. Each docstring names the file that does."""

import errno
from pathlib import Path

import pytest
import torch


def test_tree_map_only_changes_the_tensors_and_keeps_the_rest():
    """runtime/stream.py and analysis/sensitivity.py"""
    from torch.utils._pytree import tree_map_only

    one = torch.tensor(1)
    assert tree_map_only(torch.Tensor, torch.neg, [one, (one, None, 5)]) == [-1, (-1, None, 5)]
    assert tree_map_only(torch.Tensor, torch.neg, None) is None


def test_torch_tells_whether_the_cpu_multiplies_bf16():
    """runtime/cpu_products.py"""
    assert isinstance(torch.cpu._is_avx512_supported(), bool)
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)


def test_a_linear_layer_looks_its_function_up_at_each_call(monkeypatch):
    """runtime/cpu_products.py replaces the function."""
    layer = torch.nn.Linear(2, 2)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: "replaced")
    assert layer(torch.ones(2)) == "replaced"


def test_a_module_runs_the_forward_in_its_own_dictionary():
    """runtime/stream.py"""
    layer = torch.nn.Linear(2, 2)
    vars(layer)["forward"] = str.upper
    assert layer("replaced") == "REPLACED"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a file that is always full")
def test_a_full_disk_keeps_its_error_number_only_if_torch_is_given_an_open_file():
    """quantize/journal.py"""
    with pytest.raises(RuntimeError):
        torch.save(torch.ones(2), "/dev/full")
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"), Path("/dev/full").open("wb") as file:
        torch.save(torch.ones(2), file)


@pytest.mark.slow
def test_a_build_waits_on_a_file_named_lock_that_nobody_holds(tmp_path, monkeypatch):
    """quantize/quark_adapter/startup.py chooses the folder, and deletes such files."""
    from torch.utils import cpp_extension, file_baton

    def give_up(_baton):
        raise TimeoutError

    monkeypatch.setattr(file_baton.FileBaton, "wait", give_up)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel" / "lock").touch()
    (tmp_path / "kernel.cpp").touch()
    with pytest.raises(TimeoutError):
        cpp_extension.load("kernel", [str(tmp_path / "kernel.cpp")])


def test_a_change_in_place_through_a_parameter_raises_the_tensors_version():
    """formats/one_pass.py"""
    tensor = torch.ones(4)
    before = tensor._version
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    parameter.mul(2)
    assert tensor._version == before
    parameter.mul_(2)
    assert tensor._version > before
