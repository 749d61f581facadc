"""Sends what the libraries print to the run's log."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console


@contextmanager
def libraries_logged_to(path: Path, console: Console) -> Iterator[None]:
    """Only `console` still reaches the terminal.

    This works on file descriptors, because Quark's loggers, tqdm and the C++ compiler each hold their own.
    """
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as log, os.fdopen(os.dup(2), "w", errors="replace") as terminal:
        if sys.stderr is sys.__stderr__:
            console.size = console.size
            console.file = terminal
        try:
            for descriptor in saved:
                os.dup2(log.fileno(), descriptor)
            yield
        finally:
            _flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            console.file = sys.stderr


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The log's disk may be full.
        with suppress(OSError):
            stream.flush()
