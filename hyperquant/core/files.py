"""The one way to write a file: so that a reader, or a crash, never finds half of it."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FREE_BYTES = 1 << 20
_PARTIAL = ".partial-"
_CHECKSUM_BYTES = 16
_BYTES_HASHED_AT_ONCE = 1 << 18
BYTES_BETWEEN_DROPS = 16 << 20


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to. If the block ends well, that file replaces `path` in one step."""
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces the file's contents. Text is written in UTF-8."""
    with writing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_checked(path: Path, data: bytes | memoryview) -> None:
    """Replaces the file's contents with a checksum and this data, for `read_checked`."""
    with writing(path) as partial, partial.open("wb") as file:
        file.write(xxhash.xxh3_128_digest(data))
        file.write(data)


def read_checked(path: Path) -> bytes | None:
    """The data that `write_checked` wrote, or None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            stored_checksum = file.read(_CHECKSUM_BYTES)
            data = file.read()
    except OSError:
        return None
    if xxhash.xxh3_128_digest(data) != stored_checksum:
        return None
    return data


def checksum(path: Path, from_the_disk: bool = False) -> str:
    """A fingerprint of a file's contents that is as quick as reading it. It shows damage, and not forgery.

    A flushed file can be read `from_the_disk`, and is then not kept in the page cache.
    """
    hasher = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_BYTES_HASHED_AT_ONCE))
    with path.open("rb") as file:
        while True:
            if from_the_disk and file.tell() % BYTES_BETWEEN_DROPS == 0:
                drop_from_page_cache(file, end=file.tell())
            size = file.readinto(buffer)
            if size == 0:
                return hasher.hexdigest()
            hasher.update(buffer[:size])


def drop_from_page_cache(file: BinaryIO, end: int = 0) -> None:
    """Starts to flush a file up to `end`, where 0 is all of it, and frees the memory of what is on the disk already."""
    # macOS cannot be asked to.
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)


def is_partial(name: str) -> bool:
    """Whether a file of this name is one that `writing` has not finished."""
    return name.startswith(_PARTIAL)


def files_under(folder: Path) -> list[str]:
    """The paths from a folder to all files and links in it."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted(path.relative_to(folder).as_posix() for path in paths if not is_partial(path.name))


def remove_partial_files(folder: Path) -> None:
    """Deletes what killed writers left in this folder. No other process may be writing there."""
    for stray in folder.glob(f"{_PARTIAL}*"):
        stray.unlink()


def remove_hidden_files(draft: Path) -> None:
    """Deletes what killed writers, ours or a library's, left in an export that is being written."""
    for stray in draft.rglob(".*"):
        stray.unlink()


def is_disk_full(error: BaseException, folder: Path) -> bool:
    """Whether the system refused a write for want of room.

    Another program's failure carries no error number, so the room that is left under `folder` counts too.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return True
        cause = cause.__cause__ or cause.__context__
    return folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def _flush(path: Path) -> None:
    """Waits until the file is on the disk, which is when a full network disk first says so."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
