"""A run's folder. `model/` appears in one step, and nothing of the user's is replaced unasked."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.console import inert
from hyperquant.core.errors import Problem, RequestError, first_line, some
from hyperquant.core.files import files_under, is_partial, remove_partial_files, write_whole
from hyperquant.core.locations import absolute
from hyperquant.core.result import Result
from hyperquant.core.run_files import LOG, MODEL, RECIPE, REPORT, RESULT, SCORES, read_result
from hyperquant.core.store import Store
from hyperquant.jobs.migration import open_result
from hyperquant.jobs.provenance import changed_in_export

_WORK = ".unfinished"
_REPLACED = ".replaced"
_LOCK = ".lock"
# result.json comes last, so that it never speaks of what is not there yet.
_A_RUN = (MODEL, RECIPE, SCORES, REPORT, RESULT)


class RunFolder:
    """The paths in a run's folder, and the steps by which they change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL
        self.log = path / LOG
        self.work = path / _WORK
        self.draft = self.work / MODEL
        """Where the export is written and verified."""
        self.holds_earlier_run = False

    @classmethod
    def for_request(cls, request: Request) -> "RunFolder":
        """Checks that the folder may be used, without making it."""
        if request.output_dir is None:
            return cls(fresh_path(f"{request.recipe_name[:60]}-{request.gpu.name}"))
        folder = cls(absolute(request.output_dir))
        with explaining_os_errors(folder.path):
            folder._require_free(request)
        return folder

    @classmethod
    def with_the_model_of(cls, request: Request, key: Callable[[], str]) -> "RunFolder | None":
        """The folder in which the same command has made its model already, if there is one.

        `key` gives the command's job key. With no output_dir, the folders under ./outputs are searched.
        """
        paths = sorted(absolute("outputs").glob("*"), reverse=True)
        if request.output_dir:
            paths = [absolute(request.output_dir)]
        for folder in map(cls, paths):
            with suppress(OSError, RequestError):
                result = folder.published_result()
                is_the_same_job = folder.model.is_dir() and _can_go_on(request, result) and result.job_key == key()
                if is_the_same_job and not changed_in_export(result, folder.model):
                    with folder._lock():
                        return folder
        return None

    def finish_publishing(self) -> None:
        """Moves into place what a job was moving when it was killed."""
        if (self.path / _REPLACED).exists():
            with explaining_os_errors(self.path), self._lock():
                self._finish_or_undo_replacing()

    def published_result(self) -> Result:
        """The result that belongs to `model/`, even if a kill came between moving the one and the other."""
        if (self.path / _REPLACED).exists() and not self.draft.exists() and (self.work / RESULT).exists():
            return read_result(self.work)
        return read_result(self.path)

    @contextmanager
    def claimed(self, request: Request | None) -> Iterator[None]:
        """Makes the folder and keeps other runs out of it. Raises RequestError if the request's job may not use it.

        No request is given for more work on the run that the folder holds.
        """
        with explaining_os_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock().acquire()
        with lock:
            with explaining_os_errors(self.path):
                self._finish_or_undo_replacing()
                remove_partial_files(self.path)
                remove_partial_files(self.model)
                # Another run may have finished here since the first look.
                if request:
                    self._require_free(request)
                self.holds_earlier_run = bool(self._worth_keeping() & set(_A_RUN))
                self.log.touch()
            try:
                yield
            finally:
                self._finish_or_undo_replacing()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder while it is read. Raises RequestError if one is in it."""
        with ExitStack() as held:
            # No run of ours can change a folder that may not be written.
            if os.access(self.path, os.W_OK):
                with explaining_os_errors(self.path):
                    held.enter_context(self._lock())
            yield

    def begin_work(self, key: str | None, search_beside: bool = False) -> None:
        """Keeps what a stopped run with the same key left, here or else in a folder beside this one."""
        for stopped in self._stopped_with(key, search_beside):
            if stopped.path == self.path:
                return
            with suppress(OSError), stopped._lock():
                stopped.work.rename(self.work)
                return
        Store(self.work).begin(key)

    def finished_bytes(self, key: str, search_beside: bool) -> int:
        """The disk space of the work that `begin_work` would keep."""
        stopped = next(self._stopped_with(key, search_beside), None)
        return sum(path.stat().st_size for path in stopped.work.rglob("*")) if stopped else 0

    def _stopped_with(self, key: str | None, search_beside: bool) -> Iterator["RunFolder"]:
        for folder in (self, *map(RunFolder, self.path.parent.glob("*") if search_beside else ())):
            if key and Store(folder.work).key == key:
                yield folder

    def _lock(self) -> FileLock:
        """A run that is still going holds this lock. Taking it then raises Timeout, which is an OSError."""
        return FileLock(self.path / _LOCK, timeout=0)

    def drop_work(self) -> None:
        """Deletes the unfinished work."""
        shutil.rmtree(self.work, ignore_errors=True)

    def publish(self, files: dict[str, str]) -> None:
        """Replaces an earlier run with the draft and these files. All writing comes first, as the disk may fill."""
        self._require_only_ours()
        for name, text in files.items():
            write_whole(self.work / name, text)
        (self.path / _REPLACED).mkdir()
        _move(reversed(_A_RUN), self.path, self.path / _REPLACED)
        _move(_A_RUN, self.work, self.path)
        self._finish_or_undo_replacing()
        self.drop_work()
        self.holds_earlier_run = False

    def record(self, files: dict[str, str]) -> None:
        """Writes these files, each given as its name and its text."""
        # Without a result beside them, the others would be taken for the user's.
        if not (self.path / RESULT).exists():
            write_whole(self.path / RESULT, files[RESULT])
        for name, text in files.items():
            write_whole(self.path / name, text)

    def add_to_log(self, line: str) -> None:
        """Appends a line to the log, with nothing in it that could drive a terminal."""
        with self.log.open("a", encoding="utf-8") as log:
            print(inert(line), file=log)

    def add_scores(self, scores: dict[str, Any]) -> None:
        """Both models' scores, sample by sample, beside those of an earlier evaluation."""
        if not scores:
            return
        path = self.path / SCORES
        stored = {}
        if path.exists():
            stored = json.loads(path.read_bytes())
        for role, by_task in scores.items():
            stored.setdefault(role, {}).update(by_task)
        write_whole(path, json.dumps(stored))

    def _finish_or_undo_replacing(self) -> None:
        """If publishing stopped before the new model was in place, the earlier run comes back."""
        replaced = self.path / _REPLACED
        if not replaced.exists():
            return
        _move(_A_RUN, replaced if self.draft.exists() else self.work, self.path)
        shutil.rmtree(replaced)

    def _require_free(self, request: Request) -> None:
        for name in filter(None, (request.recipe.model, request.recipe.base_model)):
            source = absolute(name)
            linked_to = (path.resolve() for path in (source, *source.glob("*")))
            if source == self.path or any(path.is_relative_to(self.model.resolve()) for path in linked_to):
                message = f"{self.path} holds the source model."
                raise RequestError(Problem("output_dir", message, "Choose another folder."))
        if request.checkpoint:
            theirs, ours = absolute(request.checkpoint).resolve(), self.path.resolve()
            is_inside = any(path.resolve().is_relative_to(ours / MODEL) for path in (theirs, *theirs.glob("*")))
            if is_inside or ours.is_relative_to(theirs):
                message = f"A run in {self.path} would change the checkpoint."
                raise RequestError(Problem("output_dir", message, "Choose a folder outside it."))
        self._require_only_ours()
        found = self._worth_keeping()
        if found and not request.overwrite:
            fix = "Choose another folder, or add overwrite=true, which replaces only what an earlier job wrote there."
            raise RequestError(Problem("output_dir", f"{self.path} already holds {some(sorted(found))}.", fix))

    def _require_only_ours(self) -> None:
        """Raises RequestError if a new run would replace a file that the folder's result.json does not account for."""
        others = [name for name in _A_RUN if os.path.lexists(self.path / name)]
        with suppress(RequestError):
            result = open_result(self.path)
            may_have_scores = result.recovery or result.status == "failed"
            theirs = [name for name in others if name == SCORES and not may_have_scores]
            others = [name for name in others if name == MODEL]
            if result.model_path and result.status != "skipped" and self.model.is_dir() and not self.model.is_symlink():
                others = [f"{MODEL}/{file}" for file in files_under(self.model) if file not in result.export_files]
            others += theirs
        if others:
            message = (
                f"{self.path} holds {some(others)}, which no job is known to have written, and a run would replace."
            )
            raise RequestError(Problem("output_dir", message, "Choose another folder, or move that out of the way."))

    def _worth_keeping(self) -> set[str]:
        """All but the traces of a job of ours that made no model, since it failed or was skipped."""
        if not self.path.exists():
            return set()
        names = {path.name for path in self.path.iterdir() if not is_partial(path.name)}
        if LOG in names and MODEL not in names:
            names.remove(LOG)
            with suppress(RequestError):
                if read_result(self.path).status in ("failed", "skipped"):
                    names -= set(_A_RUN)
        return names - {_WORK, _REPLACED, _LOCK}


def _can_go_on(request: Request, result: Result) -> bool:
    if result.unfinished == "evaluation" or (result.unfinished == "benchmark" and request.bench.enabled):
        return True
    # A model whose job has ended is taken up only where the job would else be refused.
    return request.output_dir is not None and not request.overwrite


def servable(model: Path) -> Path:
    """An export's folder, or the one file in it that an engine is given."""
    for entry in catalog.formats().values():
        if entry.suffix:
            for file in model.glob(f"*{entry.suffix}"):
                return file
    return model


def is_weight_file(file: str | Path) -> bool:
    """Whether this file of an export holds weights."""
    suffix = Path(file).suffix
    return suffix == ".safetensors" or any(suffix == entry.suffix for entry in catalog.formats().values())


def weight_bytes(model: Path) -> int:
    """The size of the weight files in an export's folder."""
    return sum(file.stat().st_size for file in model.iterdir() if is_weight_file(file))


def fresh_path(name: str) -> Path:
    """A path under ./outputs that no other run has, with the date and this name in it."""
    name = re.sub(r"[^\w.-]", "_", name)
    return absolute(f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}-{name}-{secrets.token_hex(3)}")


@contextmanager
def explaining_os_errors(path: Path) -> Iterator[None]:
    """Turns a lock that is taken, or a failure to write under `path`, into a RequestError."""
    try:
        yield
    except Timeout as error:
        problem = Problem("output_dir", f"Another run is writing to {path}.", "Wait, or choose another folder.")
        raise RequestError(problem) from error
    except OSError as error:
        problem = Problem("output_dir", f"{path} cannot be written: {first_line(error)}.", "Choose another folder.")
        raise RequestError(problem) from error


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).replace(target / name)
