"""Reads the tensors' headers from a file that torch.save wrote, with no torch, and without running the file's code."""

import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

from hyperquant.model.checkpoint import Tensor

_DTYPES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16", "LongStorage": "I64"}


def read_pickled_header(folder: Path, file: str) -> dict[str, Tensor]:
    """The dtype and shape of each tensor in the file. Raises ValueError unless it holds only named tensors."""
    try:
        with zipfile.ZipFile(folder / file) as archive:
            (member,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(member) as data:
                content = _HeaderUnpickler(data, file).load()
    except Exception as error:  # A damaged pickle can raise nearly any error.
        raise ValueError(str(error)) from error
    if not isinstance(content, dict):
        raise ValueError("it holds no named tensors")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(f"{name} is not a tensor")
    return dict(content)


class _HeaderUnpickler(pickle.Unpickler):
    """It knows only the names that a state dict needs, and gives each a harmless stand-in."""

    def __init__(self, data: Any, file: str) -> None:
        super().__init__(data)
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return partial(_header, self._file)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return _data_of_parameter
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not a plain tensor")

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, *_ = pid
        return dtype


def _header(file: str, dtype: str, _offset: int, shape: tuple[int, ...], *_more: Any) -> Tensor:
    return Tensor(dtype, tuple(map(int, shape)), file)


def _data_of_parameter(data: Tensor, *_more: Any) -> Tensor:
    return data
