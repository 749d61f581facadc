"""Tells one model from another: for the keys of cached results, and to notice that a run's files have changed."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from hyperquant.core.cache import cached_checksum, digest, file_key
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import is_for_people

OF_THE_BASE = "base/"
"""What starts the names of its base's files among an adapter's checksums."""
_FILES_AT_ONCE = 4
_BYTES_AHEAD = 4 << 30


def identity(checkpoint: Checkpoint) -> str:
    """A hub model's name and revision, or a digest of a folder's `checksums`. An adapter's covers its base too."""
    if checkpoint.merge:
        return digest([identity(part) for part in checkpoint.parts])
    if checkpoint.revision:
        return f"{checkpoint.name}@{checkpoint.revision}"
    return digest(checksums(checkpoint))


def cache_key(checkpoint: Checkpoint) -> str:
    """Like `identity`, but no weights are read for it. It changes when a folder's files are saved again, or moved."""
    if checkpoint.merge:
        return digest([cache_key(part) for part in checkpoint.parts])
    if checkpoint.revision:
        return identity(checkpoint)
    return digest([file_key(path) for path in _defining_paths(checkpoint).values()])


def checksums(checkpoint: Checkpoint) -> dict[str, str]:
    """The checksum of each file that decides what the model answers: its weights, config, tokenizer and code."""
    with Manifest(checkpoint) as manifest:
        return manifest.whole()


class Manifest(ExitStack):
    """Takes a model's `checksums` in other threads, a little ahead of whoever reads its weights.

    That reader then finds each file in the page cache, so the disk is read once for both.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._paths = _defining_paths(checkpoint)
        self._prefix = OF_THE_BASE if checkpoint.merge else ""
        weights = [self._prefix + file for file in checkpoint.weight_files]
        self._weights = {file: self._paths[file].stat().st_size for file in weights if file in self._paths}
        self._taken: dict[str, Future[str]] = {}
        self._readers = ThreadPoolExecutor(_FILES_AT_ONCE)
        self.callback(self._readers.shutdown, wait=False, cancel_futures=True)
        self._start(self._paths.keys() - self._weights.keys())

    def read_ahead_of(self, tensors: Iterable[str]) -> None:
        """Starts on the files that hold these tensors, and on those that follow the last of them."""
        files = {self._prefix + tensor.file for tensor in self._checkpoint.stored_for(tensors).values()}
        self._start(sorted(files & self._weights.keys()))
        last = max(files, default="")
        ahead = 0
        for file, size in self._weights.items():
            if file > last and ahead < _BYTES_AHEAD:
                self._start([file])
                ahead += size

    def so_far(self) -> dict[str, str]:
        """The checksums of the files that have been started on."""
        return {file: self._taken[file].result() for file in self._paths if file in self._taken}

    def agrees_with(self, earlier: Mapping[str, str]) -> bool:
        """Whether these files still have these checksums."""
        self._start(earlier.keys() & self._paths.keys())
        return earlier.items() <= self.so_far().items()

    def whole(self) -> dict[str, str]:
        """All checksums. A base on the hub, which need not have been downloaded, is one entry with its `identity`."""
        self._start(self._paths)
        if self._checkpoint.merge and self._checkpoint.merge.base.revision:
            return self.so_far() | {f"{OF_THE_BASE}revision": identity(self._checkpoint.merge.base)}
        return self.so_far()

    def _start(self, files: Iterable[str]) -> None:
        for file in files:
            if file not in self._taken:
                self._taken[file] = self._readers.submit(cached_checksum, self._paths[file])


def _defining_paths(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files of an adapter's base are listed under base/, unless that is on the hub."""
    if checkpoint.merge:
        adapter, base = checkpoint.parts
        of_base = {} if base.revision else _defining_paths(base)
        return _defining_paths(adapter) | {OF_THE_BASE + file: path for file, path in of_base.items()}
    for_serving = [file for file in checkpoint.auxiliary_files if not is_for_people(file)]
    return {file: checkpoint.path(file) for file in (*checkpoint.defining_files, *for_serving)}


def model_digest(file_checksums: Mapping[str, str]) -> str:
    """The digest that a recipe has of a local model with these `checksums`."""
    # A model that is one file may be renamed.
    if len(file_checksums) == 1:
        return digest(list(file_checksums.values()))
    return digest(dict(file_checksums))
