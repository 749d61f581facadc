"""Notes how far an export has come, so that a job that was stopped goes on from the last block that it saved."""

import os
import shutil
import time
from collections.abc import Mapping
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.files import checksum, read_checked, write_checked
from hyperquant.core.progress import Progress
from hyperquant.model.identity import Manifest
from hyperquant.planning.plan import Plan
from hyperquant.text.tokens import Sample

_STATE = "state.pt"
_MOST_SHARE_OF_THE_TIME = 0.05
_ALWAYS_SAVED_BYTES = 4 << 20
_FIRST_GUESS_OF_BYTES_A_SECOND = 200e6


class Journal:
    """The state of the work in `folder`, kept beside it. It holds only for this plan, text, device and source."""

    def __init__(self, plan: Plan, batches: list[list[Sample]], device_name: str, folder: Path) -> None:
        self._folder = folder
        self._path = folder.with_name(_STATE)
        samples = list(chain.from_iterable(batches))
        files = [[part.revision, part.weight_files] for part in plan.source.parts]
        self._key = cache.digest([plan.weights_key, files, samples, device_name, cache.versions()])
        self._checksums: dict[str, str] = {}
        """Of each finished file, by its path from the state's folder. A run's folder may be moved."""
        self._last_save = time.monotonic()
        self._bytes_a_second = _FIRST_GUESS_OF_BYTES_A_SECOND

    def recall(self, manifest: Manifest, device: torch.device, progress: Progress) -> dict[str, Any] | None:
        """The state that was last saved with these very settings. Work made with others, or damaged, is deleted."""
        state = self._read(device)
        if state is None and self._path.exists():
            progress.say("An earlier run's notes are damaged, so its work is done again.")
        if state and state["key"] == self._key and manifest.agrees_with(state["source"]):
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

    def is_due(self, state_bytes: int) -> bool:
        """Whether enough time has passed to save a state of this size. After a yes, the time counts anew."""
        allowed = _MOST_SHARE_OF_THE_TIME * (time.monotonic() - self._last_save) * self._bytes_a_second
        if state_bytes > max(allowed, _ALWAYS_SAVED_BYTES):
            return False
        self._last_save = time.monotonic()
        return True

    def save(self, manifest: Manifest, finished_files: Mapping[Path, str], state: Mapping[str, Any]) -> None:
        """Replaces the state, in one step. It is void once a finished file, or one that was read, has changed."""
        for file, its_checksum in finished_files.items():
            self._checksums[os.path.relpath(file, self._path.parent)] = its_checksum
        whole = {"key": self._key, "source": manifest.so_far(), "checksums": self._checksums, **state}
        started = time.monotonic()
        buffer = BytesIO()
        torch.save(whole, buffer)
        write_checked(self._path, buffer.getbuffer())
        if buffer.tell() > _ALWAYS_SAVED_BYTES:
            self._bytes_a_second = buffer.tell() / (time.monotonic() - started)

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
