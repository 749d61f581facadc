"""Finds the rows in a JSON value, which may be laid out in any of pandas' orients."""

from collections.abc import Collection
from itertools import zip_longest
from typing import Any

from hyperquant.text import columns, logs
from hyperquant.text.columns import by_plain_name
from hyperquant.text.messages import is_chat
from hyperquant.text.notes import Notes

_WRAPPERS = ("data", "rows", "records", "items", "examples", "samples", "documents", "train")


def rows_of(data: Any, column: str | None, notes: Notes) -> list[Any]:
    """Return the rows of a JSON value: a list, a table by columns or by index, a wrapped list, or one row."""
    if isinstance(data, list):
        return data
    if not isinstance(data, dict) or not data:
        return [data]
    if isinstance(data.get("data"), list) and ("columns" in data or "index" in data):
        return _split_rows(data)

    lists = []
    for key, value in data.items():
        if isinstance(value, list):
            lists.append(key)
    is_wrapper = len(lists) == 1 and columns.plain_name(lists[0]) in _WRAPPERS
    if not is_wrapper and is_one_row(data, column):
        return [data]
    if _is_grid(data) and _is_by_columns(data, column):
        return _rows_of_columns(data)
    if _are_numbers(data) or _is_grid(data):
        return list(data.values())
    if len(lists) == 1:
        for key in data:
            if key != lists[0]:
                notes.leave_out(key)
        return list(data[lists[0]])
    if len(lists) == len(data):
        return [dict(zip(data, values, strict=True)) for values in zip_longest(*data.values())]
    return [data]


def is_one_row(data: Any, column: str | None) -> bool:
    """Return whether a JSON value is a single sample, rather than a table of them."""
    if not isinstance(data, dict):
        return not isinstance(data, list) or is_chat(data)
    fields = by_plain_name(data.items())
    if logs.open_request(fields) != fields:
        return True
    names = _text_columns(fields, column)
    if not names and len(fields) == 1:
        names = list(fields)
    return any(isinstance(fields[name], str) or is_chat(fields[name]) for name in names)


def _text_columns(present: Collection[str], column: str | None) -> list[str]:
    if column:
        return columns.named_columns(column, present) or []
    usual = columns.usual_columns(present)
    if usual is None:
        return []
    return usual.names()


def _split_rows(data: dict[str, Any]) -> list[Any]:
    """Return the rows of orient="split". A Series has no columns, and its values are the rows."""
    names = data.get("columns")
    rows = []
    for values in data["data"]:
        if isinstance(names, list) and isinstance(values, list):
            rows.append(by_plain_name(zip(names, values, strict=True)))
        else:
            rows.append(values)
    return rows


def _is_grid(data: dict[str, Any]) -> bool:
    """Tell whether all values are objects whose keys are the same, or are row numbers."""
    first = next(iter(data.values()))
    for value in data.values():
        if not isinstance(value, dict) or not (value.keys() == first.keys() or _are_numbers(value)):
            return False
    return True


def _is_by_columns(data: dict[str, dict[str, Any]], column: str | None) -> bool:
    """Tell orient="columns", {column: {row: value}}, from orient="index", {row: {column: value}}."""
    inner = next(iter(data.values()))
    if _are_numbers(inner):
        return True
    if _are_numbers(data):
        return False
    return not is_one_row(inner, column) or bool(_text_columns(by_plain_name(data.items()), column))


def _rows_of_columns(data: dict[str, dict[str, Any]]) -> list[Any]:
    rows: dict[str, dict[str, Any]] = {}
    for name, values in data.items():
        for label, value in values.items():
            rows.setdefault(label, dict.fromkeys(data))[name] = value
    return list(rows.values())


def _are_numbers(labels: Collection[str]) -> bool:
    return all(map(str.isdigit, labels))
