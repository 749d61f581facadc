"""A job's state: one file, state.json, which lists the work that a stopped job can go on from.

The file has the job's key and, for each stage, a digest of the stage's inputs and the checksums of its files. Work
whose inputs have changed, or whose files are damaged, is done again.
"""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, ValidationError

from hyperquant.core.cache import cached_checksum, digest
from hyperquant.core.files import write_whole

_STATE = "state.json"
_MOST_SHARE_OF_THE_TIME = 0.05
_ALWAYS_SAVED_BYTES = 4 << 20
_FIRST_GUESS_OF_BYTES_A_SECOND = 200e6


class _Stage(BaseModel, defer_build=True):
    inputs: str
    notes: str
    """The file that holds what the stage has saved."""
    checksums: dict[str, str]
    """Of that file and of the stage's others, by their paths from the store's folder, which may be moved."""


class _State(BaseModel, defer_build=True):
    version: Literal[1] = 1
    key: str | None = None
    stages: dict[str, _Stage] = {}


class Store:
    """The unfinished work in `folder`. All of its stages depend on `inputs`, and `say` is told of damage."""

    def __init__(self, folder: Path, inputs: Any = None, say: Callable[[str], None] = lambda _: None) -> None:
        self._folder = folder
        self._inputs = inputs
        self._say = say
        self._last_save = time.monotonic()
        self._bytes_a_second = _FIRST_GUESS_OF_BYTES_A_SECOND

    @property
    def key(self) -> str | None:
        """The key of the job whose work this is, or None if there is no state that this version reads."""
        return self._read().key

    def begin(self, key: str | None) -> None:
        """Deletes any work, and starts that of the job with this key."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        self._write(_State(key=key))

    def save(self, stage: str, inputs: Any, notes: bytes = b"", files: Mapping[Path, str] | None = None) -> None:
        """Replaces a stage's state in one step, given its `notes` and the checksum of each of its finished `files`."""
        started = time.monotonic()
        checksum = xxhash.xxh3_128_hexdigest(notes)
        name = f"{digest([stage, checksum])}.notes"
        write_whole(self._folder / name, notes)
        if len(notes) > _ALWAYS_SAVED_BYTES:
            self._bytes_a_second = len(notes) / (time.monotonic() - started)
        checksums = {self.stage_of(file): each for file, each in (files or {}).items()}
        self._replace(stage, _Stage(inputs=self._digest(inputs), notes=name, checksums=checksums | {name: checksum}))

    def has(self, stage: str, inputs: Any) -> bool:
        """Whether the stage was saved with these inputs, and its files are sound. If not, its state is dropped."""
        saved = self._read().stages.get(stage)
        if saved and saved.inputs == self._digest(inputs):
            paths = {self._folder / file: checksum for file, checksum in saved.checksums.items()}
            if all(path.is_file() and cached_checksum(path) == checksum for path, checksum in paths.items()):
                return True
            self._say(f"An earlier run's work on {stage} is damaged, so it is done again.")
        self.forget(stage)
        return False

    def recall(self, stage: str, inputs: Any) -> bytes | None:
        """The stage's notes, if it `has` them."""
        if not self.has(stage, inputs):
            return None
        return (self._folder / self._read().stages[stage].notes).read_bytes()

    def forget(self, stage: str) -> None:
        """Drops a stage's state."""
        if stage in self._read().stages:
            self._replace(stage, None)

    def is_due(self, notes_bytes: int) -> bool:
        """Whether enough time has passed to save notes of this size. After a yes, the time counts anew."""
        allowed = _MOST_SHARE_OF_THE_TIME * (time.monotonic() - self._last_save) * self._bytes_a_second
        if notes_bytes > max(allowed, _ALWAYS_SAVED_BYTES):
            return False
        self._last_save = time.monotonic()
        return True

    def stage_of(self, path: Path) -> str:
        """The path from the store's folder to this one, which names the stage that makes it."""
        return os.path.relpath(path, self._folder)

    def _replace(self, stage: str, saved: _Stage | None) -> None:
        state = self._read()
        earlier = state.stages.pop(stage, None)
        if saved:
            state.stages[stage] = saved
        self._write(state)
        if earlier and (saved is None or earlier.notes != saved.notes):
            (self._folder / Path(earlier.notes).name).unlink(missing_ok=True)

    def _digest(self, inputs: Any) -> str:
        return digest([self._inputs, inputs])

    def _read(self) -> _State:
        with suppress(OSError, ValidationError):
            return _State.model_validate_json((self._folder / _STATE).read_bytes())
        return _State()

    def _write(self, state: _State) -> None:
        write_whole(self._folder / _STATE, state.model_dump_json())
