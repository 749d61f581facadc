"""Finds the text, or the chat, in each row of a table."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from hyperquant.core.errors import Problem, RequestError, some

Chat = list[dict[str, str]]
Document = str | Chat

CHAT_COLUMNS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = (*CHAT_COLUMNS, "text", "content", "article", "document", "prompt")
_ROLES = {"human": "user", "gpt": "assistant"}


def documents(table: Iterable[Any], column: str | None, name: str, column_key: str) -> Iterator[Document]:
    """Yield the text or chat of each row that is not empty, from `column` or else from one of a usual name.

    Errors call the table `name`, and advise the recipe key `column_key` for choosing another column.
    """
    for number, row in enumerate(table, start=1):
        where = f"{name}, row {number}"
        value = row
        if isinstance(row, dict):
            value = _text_field(row, column, where, column_key)
        if isinstance(value, str):
            text = value.replace("\r\n", "\n").strip()
            if text:
                yield text
        elif value not in (None, []):
            yield _chat(value, where, column_key)


def _text_field(row: dict[str, Any], column: str | None, where: str, column_key: str) -> Any:
    """Return what the row holds in its text column, or None if the whole row is empty."""
    fields = {}
    for name, value in row.items():
        fields[str(name).strip().lower()] = value
    if not any(fields.values()):
        return None

    key = _text_column(list(fields), column)
    if key is None:
        present = some([str(name) for name in row], 8)
        message = f"It has no column {column or 'of a usual name, such as text'}, only {present}."
        raise RequestError(Problem(where, message, f"Choose one with {column_key}=NAME."))
    value = fields[key]
    # A CSV file holds a chat as JSON text.
    if key in CHAT_COLUMNS and isinstance(value, str) and value.strip():
        try:
            return json.loads(value)
        except ValueError as error:
            raise RequestError(Problem(where, f"Its {key} are not valid JSON.", "Correct the row.")) from error
    return value


def _text_column(present: list[str], chosen: str | None) -> str | None:
    """Return the chosen column, the only column or the first of a usual name; None if that is not present."""
    if chosen:
        candidates = [chosen.lower()]
    elif len(present) == 1:
        candidates = present
    else:
        candidates = list(TEXT_COLUMNS)
    for candidate in candidates:
        if candidate in present:
            return candidate
    return None


def _chat(value: Any, where: str, column_key: str) -> Chat:
    """Return messages in OpenAI's form (role, content), given those or ShareGPT's (from, value)."""
    if not isinstance(value, list):
        raise _not_a_chat(where, column_key)
    chat = []
    for message in value:
        if not isinstance(message, dict):
            raise _not_a_chat(where, column_key)
        fields = {str(key).lower(): item for key, item in message.items()}
        role = fields.get("role", fields.get("from"))
        content = fields.get("content", fields.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise _not_a_chat(where, column_key)
        role = role.lower()
        chat.append({"role": _ROLES.get(role, role), "content": content})
    return chat


def _not_a_chat(where: str, column_key: str) -> RequestError:
    message = "It holds neither text nor a list of messages with a role and content."
    return RequestError(Problem(where, message, f"Correct the row, or choose a column with {column_key}=NAME."))
