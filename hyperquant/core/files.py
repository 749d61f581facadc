"""The one way to write a file: so that a reader, or a crash, never finds half of it."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FREE_BYTES = 1 << 20


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to. If the block ends well, that file replaces `path` in one step."""
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    """Replaces the file's contents with this text, in UTF-8."""
    with writing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove_partial_files(folder: Path) -> None:
    """Deletes the hidden files that killed writers left in a folder of our own."""
    for stray in folder.rglob(".*"):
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
