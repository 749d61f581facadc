"""Keeps slow results about a source model, safely among parallel jobs.

An entry has a kind, which is its folder, and a key, which must hold all that affects it.
"""

import hashlib
import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from hyperquant.core.files import write_whole, writing
from hyperquant.core.locations import cache_folder

Json = TypeVar("Json")


def digest(value: Any) -> str:
    """A short fingerprint of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cached(kind: str, key: Any, make: Callable[[], Json]) -> Json:
    """The stored value, or else the one that `make` returns, which is then stored as JSON."""

    def write(file: Path) -> None:
        file.write_text(json.dumps(make()))

    value: Json = json.loads(cached_file(kind, key, write).read_bytes())
    return value


def cached_file(kind: str, key: Any, write: Callable[[Path], object]) -> Path:
    """The stored file, which `write` makes if it is missing. A second job waits for the first, then reads its file."""
    path = cache_folder() / kind / digest(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with writing(path) as partial:
                write(partial)
    return path


def recall(kind: str, key: Any) -> Any:
    """The value that `store` kept, or None."""
    path = cache_folder() / kind / digest(key)
    if not path.exists():
        return None
    return json.loads(path.read_bytes())


def store(kind: str, key: Any, value: Any) -> None:
    """Keeps a value for `recall`, as JSON."""
    (cache_folder() / kind).mkdir(parents=True, exist_ok=True)
    write_whole(cache_folder() / kind / digest(key), json.dumps(value))


def versions() -> list[str]:
    """The versions of the libraries that every computed result depends on."""
    return [metadata.version(name) for name in ("hyperquant", "amd-quark", "torch", "transformers")]


def task_digests(folder: Path) -> list[str]:
    """The digests of the code and configs in a folder of lm-eval tasks."""
    return [file_digest(path) for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.yaml")])]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, which is read again only once it has changed."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    return cached("digests", [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read)
