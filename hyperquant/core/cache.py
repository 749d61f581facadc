"""Keeps slow results about a source model, safely among parallel jobs."""

import hashlib
import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from hyperquant.core.files import flush, write_whole
from hyperquant.core.locations import cache_folder
from hyperquant.model.checkpoint import Checkpoint

Json = TypeVar("Json")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cached(kind: str, key: Any, make: Callable[[], Json]) -> Json:
    value: Json = json.loads(cached_file(kind, key, lambda file: file.write_text(json.dumps(make()))).read_bytes())
    return value


def recall(kind: str, key: Any) -> Any:
    """None if nothing is stored."""
    path = cache_folder() / kind / digest(key)
    return json.loads(path.read_bytes()) if path.exists() else None


def store(kind: str, key: Any, value: Any) -> None:
    (cache_folder() / kind).mkdir(parents=True, exist_ok=True)
    write_whole(cache_folder() / kind / digest(key), json.dumps(value))


def cached_file(kind: str, key: Any, write: Callable[[Path], object]) -> Path:
    """`key` must hold all that affects the file. A second job waits for the first, then reads its result."""
    path = cache_folder() / kind / digest(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(partial := path.with_suffix(".partial"))
            flush(partial)
            partial.replace(path)
    return path


def versions() -> list[str]:
    """Of the libraries that every computed result depends on."""
    return [metadata.version(name) for name in ("hyperquant", "amd-quark", "torch", "transformers")]


def task_digests(folder: Path) -> list[str]:
    """Of the code and configs in a folder of lm-eval tasks."""
    return [file_digest(path) for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.yaml")])]


def identity(checkpoint: Checkpoint) -> str:
    """A hub model's revision, or a digest of a folder's contents."""
    if checkpoint.revision:
        return f"{checkpoint.name}@{checkpoint.revision}"
    files = [*checkpoint.defining_files, *checkpoint.auxiliary_files]
    return digest({file: file_digest(checkpoint.path(file)) for file in files})


def file_digest(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    return cached("digests", [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns], read)
