"""Reads the tensors' headers from a file that torch.save wrote, with no torch, and without running the file's code."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperquant.model.checkpoint import Tensor


def read_pickled_header(folder: Path, file: str) -> dict[str, Tensor]:
    """The dtype and shape of each tensor in the file. Raises ValueError unless it holds only named tensors."""
    try:
        with zipfile.ZipFile(folder / file) as archive:
            (member,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(member) as data:
                content = _HeaderUnpickler(data).load()
    except Exception as error:  # A damaged pickle can raise nearly any error.
        raise ValueError(str(error)) from error
    if not isinstance(content, dict):
        raise ValueError("it holds no named tensors")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(f"{name} is not a tensor")
    return {name: replace(tensor, file=file) for name, tensor in content.items()}


class _HeaderUnpickler(pickle.Unpickler):
    """It knows only the names that a state dict needs, and gives each a harmless stand-in."""

    _STAND_INS: dict[tuple[str, str], Any] = {
        ("collections", "OrderedDict"): OrderedDict,
        ("torch._utils", "_rebuild_tensor_v2"): lambda dtype, _offset, shape, *_: Tensor(dtype, tuple(map(int, shape))),
        ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
        ("torch", "FloatStorage"): "F32",
        ("torch", "HalfStorage"): "F16",
        ("torch", "BFloat16Storage"): "BF16",
        ("torch", "LongStorage"): "I64",
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._STAND_INS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not a plain tensor")
        return self._STAND_INS[module, name]

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, *_ = pid
        return dtype
