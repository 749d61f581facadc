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
    """Empty rows are passed over."""
    for number, row in enumerate(table, start=1):
        where = f"{name}, row {number}"
        value = _cell(row, column, where, column_key) if isinstance(row, dict) else row
        if isinstance(value, str):
            value = value.replace("\r\n", "\n").strip()
        if value in (None, "", []):
            continue
        yield value if isinstance(value, str) else _chat(value, where, column_key)


def _cell(row: dict[str, Any], column: str | None, where: str, column_key: str) -> Any:
    cells = {str(key).strip().lower(): value for key, value in row.items()}
    if not any(cells.values()):
        return None
    usual = (*TEXT_COLUMNS, *cells) if len(cells) == 1 else TEXT_COLUMNS
    key = next((key for key in ((column.lower(),) if column else usual) if key in cells), None)
    if key is None:
        message = f"It has no column {column or 'of a usual name, such as text'}, only {some(map(str, row), 8)}."
        raise RequestError(Problem(where, message, f"Choose one with {column_key}=NAME."))
    if key in CHAT_COLUMNS and isinstance(cells[key], str) and cells[key].strip():
        try:
            return json.loads(cells[key])
        except ValueError as error:
            raise RequestError(Problem(where, f"Its {key} are not valid JSON.", "Correct the row.")) from error
    return cells[key]


def _chat(value: Any, where: str, column_key: str) -> Chat:
    chat = []
    for message in value if isinstance(value, list) else [None]:
        fields = {str(key).lower(): item for key, item in message.items()} if isinstance(message, dict) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            problem = "It holds neither text nor a list of messages with a role and content."
            raise RequestError(Problem(where, problem, f"Correct the row, or choose a column with {column_key}=NAME."))
        chat.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    return chat
