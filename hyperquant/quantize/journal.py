"""Notes how far an export has come, so that a job that was stopped goes on from its last finished block."""

import shutil
from pathlib import Path
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.files import writing
from hyperquant.planning.plan import Plan
from hyperquant.text.tokens import Sample

_STATE = "state.pt"


class Journal:
    """The state of the work in `folder`, kept beside it. It holds only for this plan, text and device."""

    def __init__(self, plan: Plan, batches: list[list[Sample]], device_name: str, folder: Path) -> None:
        self._folder = folder
        self._path = folder.with_name(_STATE)
        # A digest of the weights would cost a reading of the whole model.
        stamps = []
        for file in plan.source.defining_files:
            status = plan.source.path(file).stat()
            stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        self._key = cache.digest([plan.weights_key, stamps, batches, device_name, cache.versions()])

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
        """Replaces the state, in one step."""
        # Given a path, torch would report a full disk without its error number.
        with writing(self._path) as partial, partial.open("wb") as file:
            torch.save({"key": self._key, **state}, file)
