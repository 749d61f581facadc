"""Notes how far an export has come, so that a job that was stopped goes on from its last finished block."""

import shutil
from pathlib import Path
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.files import flush
from hyperquant.planning.plan import Plan
from hyperquant.text.tokens import Sample

_STATE = "state.pt"


class Journal:
    def __init__(self, plan: Plan, batches: list[list[Sample]], device_name: str, folder: Path) -> None:
        self._folder, self._path = folder, folder.with_name(_STATE)
        source = plan.source
        # A digest of the weights would cost a reading of the whole model.
        stamps = [source.path(file).stat() for file in source.defining_files]
        self._key = cache.digest(
            [
                plan.weights_key,
                [(stamp.st_size, stamp.st_mtime_ns, stamp.st_ctime_ns) for stamp in stamps],
                batches,
                device_name,
                cache.versions(),
            ]
        )

    def recall(self, device: torch.device) -> dict[str, Any] | None:
        """The state that was last saved with these very settings. Work made with others is deleted."""
        if self._path.exists() and self._folder.is_dir():
            state: dict[str, Any] = torch.load(self._path, device, weights_only=True)
            if state["key"] == self._key:
                return state
        self._path.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        return None

    def save(self, **state: Any) -> None:
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save({"key": self._key, **state}, file)
        flush(partial)
        partial.replace(self._path)
