"""The table of known errors, as `hyperquant doctor LOG` applies it."""

from pathlib import Path

import pytest

from hyperquant.core.conf import read_conf
from hyperquant.core.diagnosis import diagnose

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
    "  in whole_model\n  in load_block\ntorch.OutOfMemoryError: HIP out of memory.": "The whole model",
    "  in _load\n    load_whole(source)\n  in from_pretrained\nOutOfMemoryError": "The whole model",
    "  in score_task\ntorch.OutOfMemoryError: CUDA out of memory.": "task's activations",
    "  in measure_fidelity\ntorch.OutOfMemoryError: CUDA out of memory.": "Stage: evaluation",
    "OSError: CUDA_HOME environment variable is not set.\nJIT compilation failed.": "nvcc or hipcc",
    "Error building extension 'x'\n/bin/sh: 1: /opt/rocm/bin/hipcc: not found": "nvcc or hipcc",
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
