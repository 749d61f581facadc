"""Imports Quark, around the traps of its first import."""

import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from filelock import FileLock
from platformdirs import user_cache_path

from hyperquant.core import process
from hyperquant.core.errors import RequestError
from hyperquant.core.locations import writable

# Each imports a large library for functions that a job never calls.
_EXTRAS = ("quark.torch.export.onnx", "quark.torch.export.gguf_export.api", "quark.torch.utils.llm.data_preparation")


def import_quark() -> None:
    """Imports `quark.torch` unless it is imported already. Call it before any other import from Quark.

    Raises RequestError if the machine has a GPU, and no compiler for it.
    """
    if "quark.torch" in sys.modules:
        return
    with _collector_paused():
        torch = import_module("torch")
        from hyperquant.runtime.devices import missing_gpu_compiler

        problem = missing_gpu_compiler()
        if problem:
            raise RequestError(problem)
        root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or writable(user_cache_path("torch_extensions")))
        builds = root / f"hyperquant-{sys.implementation.cache_tag}-torch{torch.__version__}"
        settings = {
            "TORCH_EXTENSIONS_DIR": str(builds),
            # Quark builds its kernels with ninja, which is not on PATH unless the venv is activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")]),
            # Compiling takes longer than the rounding that it speeds up, and gives the same bytes.
            "QUARK_DISABLE_COMPILE": "1",
            # The count reads every weight again, waits for the GPU, and means nothing for a calibration by extremes.
            "QUARK_COUNT_OBSERVED_SAMPLES": "0",
        }
        with _without_extras():
            # Workers take turns to import Quark, so the slowest part of that is done beforehand, side by side.
            import_module("transformers.modeling_utils")
            with _sole_builder(builds), patch.dict(os.environ, settings), _without_model_survey():
                import_module("quark.torch")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The import makes millions of lasting objects, and Quark later collects garbage for every block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Freezing can only be undone as a whole, so a caller who has frozen objects is left alone.
        if process.is_ours or gc.get_freeze_count() == 0:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _sole_builder(builds: Path) -> Iterator[None]:
    """A process killed during the import leaves torch's `lock` file, on which every later import waits for ever."""
    builds.mkdir(parents=True, exist_ok=True)
    with FileLock(builds / "import.flock"):
        for stale in builds.rglob("lock"):
            stale.unlink()
        yield


def _without_model_survey() -> AbstractContextManager[object]:
    """Quark parses all of transformers' model files to find their experts, which the skeleton finds by itself."""
    if not process.is_ours:
        return nullcontext()
    search = Path.rglob

    def search_without_models(folder: Path, pattern: str, **options: Any) -> Iterator[Path]:
        if pattern == "modeling_*.py":
            return iter(())
        return search(folder, pattern, **options)

    return patch.object(Path, "rglob", search_without_models)


@contextmanager
def _without_extras() -> Iterator[None]:
    """Keeps the libraries that a job never uses from being imported along with Quark."""
    stand_ins: dict[str, Any] = {}
    if process.is_ours:
        # transformers would import scikit-learn, for assisted generation alone. None makes it look absent.
        stand_ins["sklearn"] = None
        # vLLM brings this along, and Quark would import it to read sources that we read ourselves.
        stand_ins["compressed_tensors"] = None
        for name in _EXTRAS:
            stand_ins[name] = _Deferred(name)
    added = stand_ins.keys() - sys.modules.keys()
    for name in added:
        sys.modules[name] = stand_ins[name]
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]


class _Deferred(ModuleType):
    """A module of functions, which is imported when one of them is called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def import_and_call(*args: Any, **kwargs: Any) -> Any:
            function = getattr(import_module(self.__name__), name)
            return function(*args, **kwargs)

        return import_and_call
