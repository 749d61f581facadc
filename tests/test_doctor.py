"""`hyperquant doctor`, the table of errors, and running out of memory."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import bytes_in, command

from hyperquant.core.conf import read_conf
from hyperquant.core.diagnosis import diagnose
from hyperquant.jobs.doctor import matching_profile, torch_findings
from hyperquant.runtime.stream import Stream

LOGS = {
    "ModuleNotFoundError: No module named 'quark'": "Quark is not installed",
    "ModuleNotFoundError: No module named 'gguf'": "gguf package",
    "ModuleNotFoundError: No module named 'torch'": "torch or transformers",
    "Command '['which', 'c++']' returned non-zero exit status 1.": "C++ compiler",
    "/bin/sh: 1: c++: not found": "C++ compiler",
    "AssertionError: Torch not compiled with CUDA enabled": "CPU build",
    "RuntimeError: HIP error: invalid device function": "does not match",
    "AttributeError: 'DynamicCache' object has no attribute 'seen_tokens'": "older transformers",
    "AttributeError: 'DynamicCache' object has no attribute 'get_max_length'": "older transformers",
    "AttributeError: 'DynamicCache' object has no attribute 'get_usable_length'": "older transformers",
    "ValueError: The repository a/b contains custom code which must be executed": "own Python code",
    "has model type `x` but Transformers does not recognize this architecture": "too old",
    "GatedRepoError: 403 Client Error.": "gated",
    "RepositoryNotFoundError: 401 Client Error.": "neither a local folder",
    "ImportError: LlamaTokenizer requires the SentencePiece library": "needs a package",
    "OSError: Can't load tokenizer for 'a/b'.": "tokenizer files",
    "  in from_pretrained\ntorch.OutOfMemoryError: HIP out of memory.": "weights do not fit",
    "  in _do_calibration\ntorch.OutOfMemoryError: CUDA out of memory.": "activations do not fit",
    "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16": "different dtypes",
    "ValueError: There is no model template defined for the model type 'granitemoe'": "no template",
    "NotImplementedError: No built-in awq configuration is available": "algorithm's config",
    "UnsupportedOperatorError: Exporting the operator 'aten::x'": "ONNX",
    "OSError: [Errno 28] No space left on device": "disk is full",
    "PermissionError: [Errno 13] Permission denied: 'out'": "cannot be written",
}


@pytest.mark.parametrize(("log", "cause"), LOGS.items())
def test_a_saved_error_is_explained(log, cause, cli):
    earlier = b"Traceback (most recent call last):\r\nNo module named 'quark'\r\n\xff\r\n"
    Path("log").write_bytes(earlier + f"Traceback (most recent call last):\n{log}\n".encode())
    done = cli("doctor", "log")
    assert cause in done.out
    assert "Fix:" in done.out


def test_every_entry_of_the_table_is_tried():
    assert {diagnose(log).message for log in LOGS} == {entry["cause"] for entry in read_conf("errors")}


def test_an_unknown_error_is_not_guessed_at(cli):
    Path("log").write_text("ValueError: something new")
    assert "No known error" in cli("doctor", "log").out
    assert cli("doctor", "missing.log").code == 2


def statuses(**variables):
    done = command("doctor", "--json", env=os.environ | variables)
    return done.returncode, {finding["subject"]: finding for finding in json.loads(done.stdout)}


def test_this_machine_is_sound():
    code, found = statuses()
    assert code == 0
    assert {found[name]["status"] for name in ("Python", "torch", "amd-quark", "transformers", "C++ compiler")} == {
        "ok"
    }


def test_it_survives_a_torch_that_crashes_and_no_compiler(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("import os; os.abort()")
    code, found = statuses(PYTHONPATH=str(tmp_path / "broken"), CXX="no-such-compiler")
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


@pytest.mark.parametrize("most", [2, 0])
def test_the_batch_is_halved_when_memory_runs_out(most, cli, model, text, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", "cache")
    advance = Stream.advance

    def advance_in_little_memory(stream, block):
        if any(len(batch) > most for batch in stream._batches):
            torch.empty(2**60, dtype=torch.uint8)
        advance(stream, block)

    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", *text, "recipe.calibration.seq_len=10"]
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "advance", advance_in_little_memory)
        done = cli(*words, "output_dir=run")
    assert "goes on with batches of 4" in done.err
    if most:
        assert done.code == 0
        assert "batch_size: 2" in Path("run/recipe.yaml").read_text()
        cli("recipe=run/recipe.yaml", "gpu=mi300x", "output_dir=again")
        assert bytes_in("again/model") == bytes_in("run/model")
    else:
        assert done.code == 3
        assert "recipe.calibration.seq_len" in done.err
        assert "activations do not fit" in cli("doctor", "run").out
