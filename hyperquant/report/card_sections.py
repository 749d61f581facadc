"""Marks the sections of a model card that hyperquant writes, so that rewriting them leaves all else as it is."""

import re

_START = "<!-- hyperquant rewrites this section: {name} -->"
_END = "<!-- end of hyperquant's section -->"
# The shapes of our sections in a card that has no marks, as the first releases wrote it.
_UNMARKED = {
    "about": r"^# .+ in .+\n\n(?:.+\n\n)?This is .+ by hyperquant\..*",
    "serving": r"^## Serving\n\nIt was made for .*\n\n(`{3,})sh\n(?:.*\n)+?\1$",
    "results": r"^## Results\n\n.+(?:\n\n(?:\|.*(?:\n\|.*)*|(?:Measured on|Scored in|With the chat template:) .*))+",
    "recipe": r"^## Recipe\n\n(?:This command repeats .*\n\n(`{3,})sh\n.*\n\1\n\n)?(`{3,})yaml\n(?:.*\n)+?\2$",
}


def with_section(card: str, name: str, text: str) -> str:
    """Returns the card with this text in the named section, which goes to the end if the card lacks it."""
    start = re.escape(_START.format(name=name))
    # If its end mark has been deleted, the section must not run on through the user's text to the next one's.
    found = re.search(f"^{start}\n(?:(?!<!-- hyperquant).*\n)*?{re.escape(_END)}", card, re.MULTILINE)
    if found:
        return card[: found.start()] + _marked(name, text) + card[found.end() :]
    if not text:
        return card
    return f"{card.rstrip()}\n\n{_marked(name, text)}\n"


def with_marked_sections(card: str) -> str:
    """Returns a stored card with our sections marked, if they are not yet."""
    if _END in card:
        return card
    for name, shape in _UNMARKED.items():
        found = re.search(shape, card, re.MULTILINE)
        if found:
            card = card[: found.start()] + _marked(name, found[0]) + card[found.end() :]
    return card


def _marked(name: str, text: str) -> str:
    return f"{_START.format(name=name)}\n\n{text}\n\n{_END}"
