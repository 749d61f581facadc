"""What can go wrong, in a form that tells the user what to do next."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hyperquant.core.spelling import nearest

_LONGEST_LINE = 300


@dataclass(frozen=True)
class Problem:
    """One mistake or fault: the key, file or tensor concerned, what is wrong, and the way out."""

    where: str
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.where}: {self.message} {self.fix}".rstrip()


class HyperquantError(Exception):
    """An error that is explained in full by its problems, with no need of a traceback."""

    exit_code: int

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(str(problem) for problem in self.problems)


class RequestError(HyperquantError):
    """The request is wrong or unsupported, and nothing was run."""

    exit_code = 2


class RunError(HyperquantError):
    """The run or a verification failed."""

    exit_code = 3


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choices nearest to `word`, or all choices when none is near."""
    choices = list(choices)
    close = nearest(word, choices)
    if close:
        return did_you_mean(close)
    return f"Choose from {', '.join(choices)}."


def did_you_mean(names: Iterable[str]) -> str:
    """Return the question that offers these names, of which there must be at least one."""
    *others, last = names
    if others:
        return f"Did you mean {', '.join(others)} or {last}?"
    return f"Did you mean {last}?"


def some(names: Iterable[str], shown: int = 3) -> str:
    """Return the first `shown` names as one phrase, which also says how many more there are."""
    names = list(names)
    listed = ", ".join(names[:shown])
    if len(names) > shown:
        return f"{listed} and {len(names) - shown} more"
    return listed


def shorten(text: str, limit: int = 80) -> str:
    """Return `text` to quote in a message: whole, or its words within `limit` characters and a mark for the rest.

    A long path or URL is cut at its punctuation. Only a run of letters that fills the whole limit is cut inside.
    """
    if len(text) <= limit:
        return text
    # One character more shows whether a word ends just at the limit.
    start = text[: limit + 1]
    up_to_a_space = re.match(r"(.*\S)\s", start, re.DOTALL)
    if up_to_a_space and up_to_a_space.end() > limit // 2:
        return f"{up_to_a_space[1]} [...]"
    up_to_punctuation = re.match(r"(.*\w)\W", start, re.DOTALL)
    if up_to_punctuation:
        return f"{up_to_punctuation[1]} [...]"
    return f"{text[:limit]} [...]"


def first_line(error: BaseException) -> str:
    """Return the start of an error's message, to quote in a sentence, or its type if it has no message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return shorten(lines[0], _LONGEST_LINE).rstrip(".")
