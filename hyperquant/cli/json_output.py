"""--json: stdout holds one JSON document, however the command ends. All else that is printed goes to stderr."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from hyperquant.core import process
from hyperquant.core.console import write_plain
from hyperquant.core.errors import Problem
from hyperquant.core.log import STDERR, STDOUT, redirected
from hyperquant.core.private import all_without_folders

NO_DOCUMENT = object()
_held: list[Any] | None = None
"""While stdout is kept for one document: the documents so far, of which the first is printed at the end."""


def print_json(data: Any) -> None:
    """Prints `data` as the command's one JSON document, indented and without local folders.

    A value that JSON lacks becomes a string, or null if it is NaN or infinite.
    """
    if _held is not None:
        _held.append(data)
        return
    valid = json.loads(json.dumps(data, default=str), parse_constant=lambda _: None)
    write_plain(json.dumps(all_without_folders(valid), indent=2))


def offer(data: Any) -> None:
    """Makes `data` the document, if stdout is kept for one and has none yet. With NO_DOCUMENT, none is printed."""
    if _held is not None:
        _held.append(data)


def failure(status: str, problems: Sequence[Problem]) -> dict[str, Any]:
    """Returns the keys that say why a command did not finish."""
    return {
        "status": status,
        "error": "\n".join(map(str, problems)),
        "reasons": [asdict(problem) for problem in problems],
    }


@contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Sends stdout to stderr inside the block, and then prints the first document that was given in it."""
    global _held
    documents: list[Any] = []
    _held = documents
    try:
        with redirected(STDOUT, STDERR), redirect_stdout(sys.stderr):
            yield
    finally:
        _held = None
    if documents and documents[0] is not NO_DOCUMENT:
        print_json(documents[0])
    if process.is_ours:
        # A library may still print as the process ends.
        os.dup2(STDERR, STDOUT)
