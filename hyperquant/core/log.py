"""Sends what the libraries print to the run's log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

_STDOUT = 1
_STDERR = 2


@contextmanager
def libraries_logged_to(path: Path, console: Console) -> Iterator[None]:
    """Append stdout and stderr to the file at `path`, so that only `console` still reaches the terminal.

    This works on file descriptors, because Quark's loggers, tqdm and the C++ compiler each hold their own.
    """
    _flush()
    saved = {_STDOUT: os.dup(_STDOUT), _STDERR: os.dup(_STDERR)}
    with path.open("ab") as log, os.fdopen(os.dup(_STDERR), "w", errors="replace") as terminal:
        if sys.stderr is sys.__stderr__:
            # Assigning the size fixes it, while rich can still measure the terminal.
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


@contextmanager
def libraries_kept_quiet() -> Iterator[None]:
    """Drop what libraries log below a warning, for a command that has no log file."""
    usual = logging.root.manager.disable
    logging.disable(max(usual, logging.INFO))
    try:
        yield
    finally:
        logging.disable(usual)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The log's disk may be full.
        with suppress(OSError):
            stream.flush()
