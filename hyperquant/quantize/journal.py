"""Notes how far an export has come, so that a job that was stopped goes on from its last finished block."""

import os
import shutil
from collections.abc import Iterable
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.files import checksum, read_checked, write_checked
from hyperquant.core.progress import Progress
from hyperquant.model.identity import identity
from hyperquant.planning.plan import Plan
from hyperquant.text.tokens import Sample

_STATE = "state.pt"


class Journal:
    """The state of the work in `folder`, kept beside it. It holds only for this plan, text and device."""

    def __init__(self, plan: Plan, batches: list[list[Sample]], device_name: str, folder: Path) -> None:
        self._folder = folder
        self._path = folder.with_name(_STATE)
        samples = list(chain.from_iterable(batches))
        self._key = cache.digest([plan.weights_key, identity(plan.source), samples, device_name, cache.versions()])
        self._checksums: dict[str, str] = {}
        """Of each finished file, by its path from the state's folder. A run's folder may be moved."""

    def recall(self, device: torch.device, progress: Progress) -> dict[str, Any] | None:
        """The state that was last saved with these very settings. Work made with others, or damaged, is deleted."""
        state = self._read(device)
        if state is None and self._path.exists():
            progress.say("An earlier run's notes are damaged, so its work is done again.")
        if state and state["key"] == self._key:
            damaged = self._first_damaged(state["checksums"])
            if damaged is None:
                self._checksums = state["checksums"]
                return state
            progress.say(f"An earlier run's {Path(damaged).name} is damaged, so its work is done again.")
        self.forget()
        return None

    def forget(self) -> None:
        """Deletes the state and the work."""
        self._checksums = {}
        self._path.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def save(self, finished_files: Iterable[Path], **state: Any) -> None:
        """Replaces the state, in one step. The files must stay as they now are, or the state is void."""
        for file in finished_files:
            name = os.path.relpath(file, self._path.parent)
            if name not in self._checksums:
                self._checksums[name] = checksum(file)
        buffer = BytesIO()
        torch.save({"key": self._key, "checksums": self._checksums, **state}, buffer)
        write_checked(self._path, buffer.getvalue())

    def _read(self, device: torch.device) -> dict[str, Any] | None:
        data = read_checked(self._path)
        if data is None:
            return None
        return dict(torch.load(BytesIO(data), device, weights_only=True))

    def _first_damaged(self, checksums: dict[str, str]) -> str | None:
        for name, expected in checksums.items():
            file = self._path.parent / name
            if not file.is_file() or checksum(file) != expected:
                return name
        return None
