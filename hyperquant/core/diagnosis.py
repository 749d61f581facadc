"""Explains another library's error, from the table in conf/errors.yaml."""

import re
import traceback

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, first_line

WORK_IN_A_LOG = "The job failed in this work: "
_MOST_CHARACTERS = 200_000
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|(can't|cannot) allocate memory|\bMemoryError", re.IGNORECASE)


def diagnose(text: str, work: str | None = None) -> Problem | None:
    """The stage, cause and fix of the error that a traceback or a log ends with, or None if it is not in the table.

    `work` is what the job was doing. A job's own log says that itself.
    """
    text = text[-_MOST_CHARACTERS:]
    # A log may hold earlier errors that the run got past, so the last traceback is tried first.
    last_traceback = text.rpartition("Traceback (most recent call last)")[2]
    work = work or next(iter(re.findall(f"^{WORK_IN_A_LOG}(.+?)\r?$", last_traceback, re.MULTILINE)), None)
    for part in (last_traceback, text):
        for entry in read_conf("errors"):
            pattern = entry.get("pattern", _OUT_OF_MEMORY.pattern)
            if entry.get("work") in (None, work) and re.search(pattern, part, re.IGNORECASE):
                return Problem(entry["stage"], entry["cause"], entry["fix"])
    return None


def explain(error: BaseException, stage: str, fix: str, work: str | None = None) -> Problem:
    """The error as a problem for the user. It gets this stage and fix if the table does not know it."""
    raw = f"{first_line(error)} ({type(error).__name__})."
    known = diagnose("".join(traceback.format_exception(error)), work)
    if known:
        return Problem(known.where, f"{known.message} The error was: {raw}", known.fix)
    return Problem(stage, raw, fix)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On a CPU torch has no type for that error, so its words must tell."""
    return _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}") is not None
