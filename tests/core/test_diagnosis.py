"""The table of known errors, as `hyperquant doctor LOG` applies it."""

from pathlib import Path

import pytest

from hyperquant.core.conf import read_conf
from hyperquant.core.diagnosis import WORK_IN_A_LOG, diagnose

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
    f"torch.OutOfMemoryError: HIP out of memory.\n{WORK_IN_A_LOG}sampling": "weights do not fit",
    f"torch.OutOfMemoryError: CUDA out of memory.\n{WORK_IN_A_LOG}quantizing": "activations do not fit",
    f"RuntimeError: DefaultCPUAllocator: can't allocate memory\n{WORK_IN_A_LOG}whole model": "The whole model",
    f"torch.OutOfMemoryError: CUDA out of memory.\n{WORK_IN_A_LOG}tasks": "task's activations",
    f"MemoryError\n{WORK_IN_A_LOG}fidelity": "evaluation text",
    "  in any_function\ntorch.OutOfMemoryError: CUDA out of memory.": "Memory ran out",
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
