"""Explains another library's error, from the table in conf/errors.yaml."""

import re
import traceback

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, first_line

_MOST_CHARACTERS = 200_000


def diagnose(text: str) -> Problem | None:
    """The stage, cause and fix of the error that a traceback or a log ends with."""
    text = text[-_MOST_CHARACTERS:]
    # A log may hold earlier errors that the run got past, so the last traceback is tried first.
    for part in (text.rpartition("Traceback (most recent call last)")[2], text):
        for entry in read_conf("errors"):
            if all(re.search(entry.get(key, ""), part, re.IGNORECASE) for key in ("pattern", "during")):
                return Problem(entry["stage"], entry["cause"], entry["fix"])
    return None


def diagnose_error(error: BaseException) -> Problem | None:
    return diagnose("".join(traceback.format_exception(error)))


def explain(error: BaseException, stage: str, fix: str) -> Problem:
    """With this stage and fix, if the table does not know the error."""
    raw = f"{first_line(error)} ({type(error).__name__})."
    if known := diagnose_error(error):
        return Problem(known.where, f"{known.message} The error was: {raw}", known.fix)
    return Problem(stage, raw, fix)


def is_out_of_memory_in_calibration(error: BaseException) -> bool:
    found = diagnose_error(error)
    return found is not None and found.where == "calibration" and "memory" in found.message


def is_full_disk(error: BaseException) -> bool:
    found = diagnose_error(error)
    return found is not None and "disk" in found.message
