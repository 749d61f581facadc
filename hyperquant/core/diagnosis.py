"""Explains another library's error, from the table in conf/errors.yaml."""

import re
import traceback

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, first_line

_MOST_CHARACTERS = 200_000


def diagnose(text: str) -> Problem | None:
    """The stage, cause and fix of the error that a traceback or a log ends with, or None if it is not in the table."""
    entry = _entry_for(text)
    if entry is None:
        return None
    return Problem(entry["stage"], entry["cause"], entry["fix"])


def explain(error: BaseException, stage: str, fix: str) -> Problem:
    """The error as a problem for the user. It gets this stage and fix if the table does not know it."""
    raw = f"{first_line(error)} ({type(error).__name__})."
    known = diagnose(_traceback_of(error))
    if known:
        return Problem(known.where, f"{known.message} The error was: {raw}", known.fix)
    return Problem(stage, raw, fix)


def needs_smaller_batch(error: BaseException) -> bool:
    """Whether activations ran out of memory. On a CPU torch has no type for that error, so the table must tell."""
    entry = _entry_for(_traceback_of(error))
    return entry is not None and bool(entry.get("needs_smaller_batch"))


def _entry_for(text: str) -> dict[str, str] | None:
    text = text[-_MOST_CHARACTERS:]
    # A log may hold earlier errors that the run got past, so the last traceback is tried first.
    last_traceback = text.rpartition("Traceback (most recent call last)")[2]
    for part in (last_traceback, text):
        for entry in read_conf("errors"):
            is_this_error = re.search(entry["pattern"], part, re.IGNORECASE)
            if is_this_error and re.search(entry.get("during", ""), part, re.IGNORECASE):
                return dict(entry)
    return None


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
