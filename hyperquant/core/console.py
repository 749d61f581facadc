"""The terminal, and users' words made safe to print on it."""

import re

from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(value: object) -> str:
    """Return a value as text with its control characters replaced, so that it cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", str(value))


def console(stderr: bool = False) -> Console:
    """Return a console on stdout, or on stderr.

    Its lines are not broken, so that a path or a command can be copied, and brackets are not markup.
    """
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 160
    return made
