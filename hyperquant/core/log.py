"""Sends what the libraries print to the run's log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

STDOUT = 1
STDERR = 2


@contextmanager
def libraries_logged_to(path: Path, console: Console) -> Iterator[None]:
    """Append stdout and stderr to the file at `path`, so that only `console` still reaches the terminal."""
    with path.open("ab") as log, os.fdopen(os.dup(STDERR), "w", errors="replace") as terminal:
        if sys.stderr is sys.__stderr__:
            # Assigning the size fixes it, while rich can still measure the terminal.
            console.size = console.size
            console.file = terminal
        try:
            with redirected(STDOUT, log.fileno()), redirected(STDERR, log.fileno()):
                yield
        finally:
            console.file = sys.stderr


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """Send what is written to one file descriptor to another for a while.

    Replacing sys.stdout would not do: Quark's loggers, tqdm and child processes each hold a stream of their own.
    """
    _flush()
    original = os.dup(descriptor)
    try:
        os.dup2(target, descriptor)
        yield
    finally:
        _flush()
        os.dup2(original, descriptor)
        os.close(original)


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
