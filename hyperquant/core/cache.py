"""Keeps slow results about a source model, safely among parallel jobs.

An entry has a kind, which is its folder, and a key, which must hold all that affects it. An entry that is damaged, or
a cache that is full or deleted, costs only the time to compute it again.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from hyperquant.core.files import checksum, read_checked, write_checked
from hyperquant.core.locations import cache_folder

Json = TypeVar("Json")


def digest(value: Any) -> str:
    """A short fingerprint of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cached(kind: str, key: Any, make: Callable[[], Json]) -> Json:
    """The stored value, or else the one that `make` returns, which is then stored as JSON."""
    value: Json = json.loads(cached_bytes(kind, key, lambda: json.dumps(make()).encode()))
    return value


def cached_bytes(kind: str, key: Any, make: Callable[[], bytes]) -> bytes:
    """The stored bytes, or else those that `make` returns. A second job waits for the first, and then reads them."""
    path = _path(kind, key)
    lock = FileLock(path.with_suffix(".lock"))
    # The lock only saves work, so a job goes on without one.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        data = read_checked(path)
        if data is None:
            data = make()
            store_bytes(kind, key, data)
        return data
    finally:
        with suppress(OSError):
            lock.release()


def recall(kind: str, key: Any) -> Any:
    """The value that `store` kept, or None."""
    return json.loads(recall_bytes(kind, key) or "null")


def store(kind: str, key: Any, value: Any) -> None:
    """Keeps a value for `recall`, as JSON."""
    store_bytes(kind, key, json.dumps(value).encode())


def recall_bytes(kind: str, key: Any) -> bytes | None:
    """The bytes that `store_bytes` kept, or None."""
    return read_checked(_path(kind, key))


def store_bytes(kind: str, key: Any, data: bytes) -> None:
    """Keeps bytes for `recall_bytes`."""
    path = _path(kind, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checked(path, data)
    except OSError as error:
        logging.getLogger(__name__).warning("The cache cannot be written, so a later job will be slower: %s", error)


def versions() -> list[str]:
    """The versions of the libraries that every computed result depends on."""
    return [metadata.version(name) for name in ("hyperquant", "amd-quark", "torch", "transformers")]


def task_code_digests(folder: Path) -> list[str]:
    """The digests of the code and configs in a folder of lm-eval tasks, but not of their data."""
    return [file_digest(path) for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.yaml")])]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, as the keys of stored sweeps have it. The file is read again only once it has changed."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return cached_for_file("digests", path, read)


def cached_checksum(path: Path, from_the_disk: bool = False) -> str:
    """The checksum of a file, which is read again only once it has changed."""
    return cached_for_file("checksums", path, partial(checksum, path, from_the_disk))


def cached_for_file(kind: str, path: Path, make: Callable[[], Json]) -> Json:
    """The value that `make` returns for a file, which is made again only once the file has changed."""
    return cached(kind, file_key(path), make)


def file_key(path: Path) -> list[str | int]:
    """A key that changes whenever the file does, and for which it need not be read."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _path(kind: str, key: Any) -> Path:
    return cache_folder() / kind / digest(key)
