"""Imports Quark, around the traps of its first import."""

import gc
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from hyperquant.core import process
from hyperquant.core.errors import RequestError
from hyperquant.core.locations import writable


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
        # Workers take turns to import Quark, so the slowest part of that is done beforehand, side by side.
        import_module("transformers.modeling_utils")
        with _sole_builder(builds), process.environment(settings), _without_model_survey():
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

    return process.replaced(Path, rglob=search_without_models)
