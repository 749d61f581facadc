"""The terminal, and users' words made safe to print on it."""

import os
import re
import sys
from typing import IO

from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(value: object) -> str:
    """Return a value as text with its control characters replaced, so that it cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", str(value))


def write_plain(text: object, end: str = "\n", stderr: bool = False) -> None:
    """Print the text exactly as it is, as JSON or CSV must be. A reader who has left, as `head` does, is no error."""
    stream = sys.stderr if stderr else sys.stdout
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        _discard_output(stream)


def _discard_output(stream: IO[str]) -> None:
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would end the process, and the job with it."""
        self.quiet = True
        _discard_output(self.file)


def console(stderr: bool = False) -> Console:
    """Return a console on stdout, or on stderr.

    Its lines are not broken, so that a path or a command can be copied, and brackets are not markup.
    """
    made = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 160
    return made
