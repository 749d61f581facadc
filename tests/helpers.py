import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hyperquant.model import storage
from hyperquant.schemes.dequantize import dequantize

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "hyperquant"]


def command(*words, **options):
    """Runs hyperquant as a process of its own."""
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, check=False, **options)


def text_of(problems):
    return "\n".join(map(str, problems))


def tensors_in(folder):
    return {name: t for file in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(file).items()}


def bytes_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def edit_tensors(folder, change):
    """Applies `change` to all of a checkpoint's tensors, and saves them as one file."""
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(tensors)
    for old in Path(folder).glob("model*.safetensors*"):
        old.unlink()
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def copy_with_outliers(source, folder, norm, readers, every):
    """Copies a model so that each `norm` makes some channels 64 times as large, and its `readers` take that back."""

    def plant(tensors):
        for name, weight in tensors.items():
            if name.endswith(f"{norm}.weight"):
                weight[5::every] *= 64
            elif name.endswith(tuple(f"{reader}.weight" for reader in readers)):
                weight[:, 5::every] /= 64

    edit_tensors(shutil.copytree(source, folder), plant)
    return folder


def pairs(firsts, seconds):
    """Every pair as a test's case. `make test` runs enough to use each value once, and `make test-engines` the rest."""
    quick = {(step % len(firsts), step % len(seconds)) for step in range(max(len(firsts), len(seconds)))}
    cases = []
    for row, first in enumerate(firsts):
        for column, second in enumerate(seconds):
            marks = () if (row, column) in quick else pytest.mark.long
            cases.append(pytest.param(first, second, marks=marks))
    return cases


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def assert_holds(new, old, where="it"):
    """Checks that every key of `old` has the same value in `new`. A later version may add keys."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{where} has lost {key}"
            assert_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, item in enumerate(old):
            assert_holds(new[index], item, f"{where}[{index}]")
    else:
        assert new == old, where


def dequantized(scheme, stored):
    """A layer's weights in FP32, from its tensors as Quark stores them, by the ends of their names."""
    rows, words = stored["weight"].shape
    shape = (rows, words * stored["weight"].element_size() * 8 // storage.bits(scheme))
    if storage.encoding(scheme, shape, stored).by_columns:
        shape = shape[::-1]
    return dequantize(storage.encoding(scheme, shape, stored), stored)
