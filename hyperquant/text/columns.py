"""Knows the usual names of columns, and chooses those that make a sample."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, replace
from typing import Any

# In each group, the earlier name wins.
CHATS = ("messages", "conversations", "conversation")
TEXTS = ("text", "content", "article", "document")
SYSTEMS = ("system", "system_prompt", "instructions")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "request", "input", "inputs", "body", "user")
CONTEXTS = ("input", "context")
REPLIES = (
    *("completion", "response", "output", "chosen", "preferred_output", "solution", "answer"),
    *("target", "targets", "assistant", "response_body", "choices", "result"),
)
TOOLS = ("tools", "functions")
REJECTED = ("rejected", "non_preferred_output")
USUAL = (*CHATS, *TEXTS, *SYSTEMS, *PROMPTS, *CONTEXTS, *REPLIES, *TOOLS, *REJECTED)


@dataclass(frozen=True)
class Columns:
    """The column that holds each part of a sample. `main` has the text, the chat or the prompt."""

    system: str | None = None
    main: str = ""
    context: str | None = None
    reply: str | None = None
    tools: str | None = None

    def names(self) -> list[str]:
        """Return the columns in the order in which they are read."""
        return list(filter(None, astuple(self)))


def usual_columns(present: Collection[str]) -> Columns | None:
    """Return the columns that make a sample, given all names in lower case, or None if they have no usual shape."""
    columns = Columns(system=_first(SYSTEMS, present), reply=_first(REPLIES, present), tools=_first(TOOLS, present))
    chat = _first(CHATS, present)
    if chat:
        return replace(columns, main=chat)
    text = _first(TEXTS, present)
    if text:
        return Columns(main=text)

    prompt = _first(PROMPTS, present)
    if prompt and columns.reply:
        return replace(columns, main=prompt, context=_first(CONTEXTS, set(present) - {prompt}))
    # A request to the Responses API has its chat under `input`.
    if prompt == "prompt" or (prompt == "input" and ("model" in present or columns.system or columns.tools)):
        return replace(columns, main=prompt)
    if "chosen" in present:
        return replace(columns, main="chosen", reply=None)
    return None


def named_columns(column: str, present: Collection[str]) -> list[str] | None:
    """Return the columns that the recipe's `column` names, as in "title+body", or None if one is not present."""
    whole = plain_name(column)
    if whole in present:
        return [whole]
    names = [name.strip() for name in re.split(r"[+,]", whole)]
    if all(name in present for name in names):
        return names
    return None


def by_plain_name(cells: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return (name, value) pairs by their names in lower case. A repeated name is numbered, as in text, text.1."""
    fields: dict[str, Any] = {}
    repeats: Counter[str] = Counter()
    for given, value in cells:
        first_choice = name = plain_name(given) or "unnamed"
        while name in fields:
            repeats[first_choice] += 1
            name = f"{first_choice}.{repeats[first_choice]}"
        fields[name] = value
    return fields


def plain_name(name: Any) -> str:
    """Return a column's name without letter case or padding."""
    return str(name).strip().lower()


def _first(names: Iterable[str], present: Collection[str]) -> str | None:
    return next((name for name in names if name in present), None)
