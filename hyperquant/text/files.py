"""Reads the rows of a local text file. A JSON value may be laid out in any of pandas' orients."""

import csv
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.text import columns, delimited, logs
from hyperquant.text.columns import by_plain_name
from hyperquant.text.messages import is_chat
from hyperquant.text.notes import Notes

RUNNING_TEXT = (".txt", ".md")
SUFFIXES = (*RUNNING_TEXT, ".jsonl", ".json", ".csv", ".tsv", ".parquet")
_BYTES_LOOKED_AT = 4096
# UTF-16 has a zero byte in each space and line end, whatever the script. UTF-8 text has a stray one at most.
_MOST_ZERO_BYTES = 0.02
_WRAPPERS = ("data", "rows", "records", "items", "examples", "samples", "documents", "train")


def read_rows(path: Path, column: str | None, notes: Notes) -> Iterator[Any]:
    """Yield the rows of a file, read as its suffix says, or raise RequestError if it is malformed.

    `column` names the text column, by which a CSV file's header and a JSON file's layout are found.
    """
    suffix = path.suffix.lower()
    start = b""
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with path.open("rb") as raw:
            start = raw.read(_BYTES_LOOKED_AT)
        # UTF-16 without a BOM is often valid UTF-8, so decoding alone would let it through.
        if start.count(0) > _MOST_ZERO_BYTES * len(start):
            raise _not_utf8(path, start)
        with path.open(encoding="utf-8-sig") as file:
            if suffix in RUNNING_TEXT:
                yield from file
            elif suffix == ".jsonl":
                yield from _json_lines(file, path, column, notes)
            elif suffix == ".json":
                yield from rows_of(_json(file, path), column, notes)
            else:
                yield from delimited.read_table(file, path, column, notes)
    except UnicodeDecodeError as error:
        raise _not_utf8(path, start) from error
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        problem = Problem(str(path), f"It cannot be read as {suffix[1:]}: {first_line(error)}.", "Correct the file.")
        raise RequestError(problem) from error


def read_lines(path: Path) -> Iterator[str]:
    """Return the lines of a running text, or raise RequestError if the file is of another type."""
    if path.suffix.lower() not in RUNNING_TEXT:
        raise RequestError(Problem(str(path), "It is not a running text.", "Name a .txt file."))
    return read_rows(path, None, Notes(path.name, ""))


def _not_utf8(path: Path, start: bytes) -> RequestError:
    encoding = json.detect_encoding(start)
    message = "It is not UTF-8 text."
    if encoding.startswith("utf-32"):
        message = "It is not UTF-8 text, but looks like UTF-32."
    elif encoding == "utf-16":
        message = "It is not UTF-8 text, but UTF-16."
    elif 0 in start:
        message = "It is not UTF-8 text. Its zero bytes suggest UTF-16 without a BOM."
    return RequestError(Problem(str(path), message, "Save it as UTF-8."))


def _parquet(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(path).iter_batches(batch_size=256):
        for row in batch.to_pylist():
            yield {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others, which a template would print."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item is not None or key == "content":
            kept[key] = _without_nulls(item)
    return kept


def _json_lines(file: TextIO, path: Path, column: str | None, notes: Notes) -> Iterator[Any]:
    lines = list(islice(filter(str.strip, file), 2))
    file.seek(0)
    if not lines or (len(lines) == 2 and _is_json(lines[0])):
        return json_lines(file, path)
    # Whatever the file is called, it may be one value, as json.dump writes it and pandas without lines=True.
    try:
        only = json.load(file)
    except json.JSONDecodeError:
        file.seek(0)
        return json_lines(file, path)
    if is_one_row(only, column):
        return iter([only])
    return iter(rows_of(only, column, notes))


def _is_json(line: str) -> bool:
    with suppress(json.JSONDecodeError):
        json.loads(line)
        return True
    return False


def json_lines(lines: Iterator[str], path: Path) -> Iterator[Any]:
    """Yield the value on each line of a file, or raise RequestError that names the line."""
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            # An empty row keeps the rows' numbers equal to the lines'.
            yield None
            continue
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            fix = "A .jsonl file has one JSON value on each line."
            raise RequestError(Problem(f"{path}:{number}", f"This is not JSON: {error.msg}.", fix)) from error


def _json(file: TextIO, path: Path) -> Any:
    try:
        return json.load(file)
    except json.JSONDecodeError as error:
        fix = "If it has one value on each line, name it .jsonl."
        raise RequestError(Problem(f"{path}:{error.lineno}", f"This is not JSON: {error.msg}.", fix)) from error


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
