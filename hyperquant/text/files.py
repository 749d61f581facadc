"""Reads the rows of a local text file, as its suffix says.

Rows may differ in shape, as a log's do, so JSON is read by Python and not into Arrow's columns.
"""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.text import columns, logs
from hyperquant.text.columns import by_plain_name
from hyperquant.text.messages import is_chat
from hyperquant.text.notes import Notes

RUNNING_TEXT = (".txt", ".md")
SUFFIXES = (*RUNNING_TEXT, ".jsonl", ".json", ".csv", ".tsv", ".parquet")
_SEPARATORS = ",;\t|"
# With one column, nobody quotes the commas in the text, so it is read with a separator that no text holds.
_NO_SEPARATOR = "\x1f"
_MOST_LINES_ABOVE_HEADER = 20
_MOST_LINES_OF_TITLE = 4
_LONGEST_CELL = 2**30
_ONE_WORD = re.compile(r"[^\W\d][\w.-]*")
_A_FEW_WORDS = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")


def read_rows(path: Path, column: str | None, notes: Notes) -> Iterator[Any]:
    """Yields the rows of a file, or raises RequestError if it is malformed.

    `column` names the text column, by which a CSV file's header and a JSON table's orient are found.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
        elif suffix in RUNNING_TEXT:
            yield from _lines(path)
        elif suffix in (".json", ".jsonl"):
            yield from _json(path, column, notes)
        else:
            yield from _csv(path, column, notes)
    except UnicodeError as error:
        message = "It is not UTF-8 text. Windows' programs often save UTF-16, or a code page."
        raise RequestError(Problem(str(path), message, "Save it as UTF-8.")) from error
    except (OSError, ValueError, RecursionError) as error:
        problem = Problem(str(path), f"It cannot be read as {suffix[1:]}: {first_line(error)}.", "Correct the file.")
        raise RequestError(problem) from error


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            if "\0" in line:  # UTF-16 without a BOM can pass for UTF-8.
                raise UnicodeError
            yield line


def _parquet(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(path).iter_batches(batch_size=256):
        for row in batch.to_pylist():
            yield {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others, which a template would print."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return value


def _json(path: Path, column: str | None, notes: Notes) -> Iterable[Any]:
    """Whatever the file is called, it may be one value, as json.dump writes it and pandas without lines=True."""
    first_lines = [line.strip() for line in islice(filter(str.strip, _lines(path)), 2)]
    is_indented = first_lines[:1] in (["["], ["{"], ["[{"])
    if path.suffix.lower() == ".jsonl" and len(first_lines) != 1 and not is_indented:
        return json_lines(_lines(path), path)
    try:
        return rows_of(json.loads("".join(_lines(path))), column, notes)
    except json.JSONDecodeError as error:
        fix = "Correct it. If it has one value on each line, name it .jsonl."
        raise RequestError(Problem(f"{path}:{error.lineno}", f"This is not JSON: {error.msg}.", fix)) from error


def json_lines(lines: Iterator[str], path: Path) -> Iterator[Any]:
    """Yields the value on each line of a file, or raises RequestError that names the line."""
    for number, line in enumerate(lines, start=1):
        try:
            # An empty row keeps the rows' numbers equal to the lines'.
            yield json.loads(line.strip() or "null")
        except json.JSONDecodeError as error:
            fix = "A .jsonl file has one JSON value on each line."
            raise RequestError(Problem(f"{path}:{number}", f"This is not JSON: {error.msg}.", fix)) from error


def rows_of(data: Any, column: str | None, notes: Notes) -> list[Any]:
    """Returns the rows of a JSON value: a list, a list under one key, a table in one of pandas' orients, or one row."""
    if isinstance(data, list) and not is_chat(data):
        return data
    if not isinstance(data, dict) or _is_one_row(data, column):
        return [data]
    lists = [key for key, value in data.items() if isinstance(value, list)]
    if "data" in lists and "columns" in lists:  # orient="split"
        return [by_plain_name(zip(data["columns"], values, strict=True)) for values in data["data"]]
    if "data" in lists or len(lists) == 1:  # orient="table", too
        key = "data" if "data" in lists else lists[0]
        notes.leave_out(*(other for other in data if other != key))
        return list(data[key])
    if len(lists) == len(data):  # to_dict("list")
        return [dict(zip(data, values, strict=True)) for values in zip_longest(*data.values())]
    is_grid = all(isinstance(value, dict) for value in data.values())
    if all(map(str.isdigit, data)) or (is_grid and not _text_columns(data, column)):  # orient="index"
        return list(data.values())
    if is_grid:  # orient="columns"
        labels = dict.fromkeys(chain.from_iterable(data.values()))
        return [{name: values.get(label) for name, values in data.items()} for label in labels]
    return [data]


def _is_one_row(data: dict[str, Any], column: str | None) -> bool:
    fields = by_plain_name(data.items())
    is_a_call = logs.open_request(fields) != fields
    cells = [fields[name] for name in _text_columns(data, column)]
    return is_a_call or any(isinstance(cell, str) or is_chat(cell) for cell in cells)


def _text_columns(names: Collection[str], column: str | None) -> list[str]:
    """Those among a table's columns that would be read, by their plain names."""
    present = by_plain_name(zip(names, names, strict=True))
    if column:
        return columns.named_columns(column, present) or []
    usual = columns.usual_columns(present)
    return usual.names() if usual else []


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _csv(path: Path, column: str | None, notes: Notes) -> Iterator[dict[str, Any]]:
    """Yields the rows under the header, or raises RequestError if the header or a row's quotes are in doubt."""
    csv.field_size_limit(_LONGEST_CELL)
    lines = _lines(path)
    head = list(islice(lines, _MOST_LINES_ABOVE_HEADER + _MOST_LINES_OF_TITLE))
    header = _find_header(head, path, column, notes.column_key)
    if "".join(head[: header.line - 1]).strip(f" \n{_SEPARATORS}"):
        notes.warn(f"The header is on line {header.line}, and the lines above it were left out as a title.")

    width = len(header.names)
    separator = header.separator if width > 1 else _NO_SEPARATOR
    # Unless the header is padded too, a cell's first spaces may be code's indentation.
    is_padded = f"{separator} " in head[header.line - 1]
    reader = csv.reader(chain(head[header.line :], lines), delimiter=separator, skipinitialspace=is_padded, strict=True)
    other_header = f"If the header is another line, set {notes.column_key}=NAME."
    where = f"{path}:{header.line + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                fix = f"Quote text that holds {separator!r}, with no space before the quote. {other_header}"
                raise RequestError(Problem(where, "The row has more cells than the header.", fix))
            yield by_plain_name(zip_longest(header.names, cells[:width], fillvalue=""))
            where = f"{path}:{header.line + reader.line_num + 1}"
    except csv.Error as error:
        message = "A quote opens in this row and is not closed at the end of its cell, so rows could run together."
        fix = f'Put the whole cell in quotes, and write a quote inside it as "". {other_header}'
        raise RequestError(Problem(where, message, fix)) from error


def _find_header(head: list[str], path: Path, column: str | None, column_key: str) -> _Header:
    """The first line that names the text's columns, unless it may be a title above the real header."""
    readings = [
        _Header(number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(head, start=1)
        for separator in _SEPARATORS
    ]
    headers = [reading for reading in readings if _text_columns(reading.names, column)]
    if not headers or headers[0].line > _MOST_LINES_ABOVE_HEADER:
        fix = f"Give it a header row with a column named text, or choose a column with {column_key}=NAME."
        raise RequestError(Problem(str(path), f"No header names the column {column or 'text'}.", fix))

    first = headers[0]
    for other in readings:
        if 0 < other.line - first.line <= _MOST_LINES_OF_TITLE and _could_head(other, first, head):
            if column:
                return other if other in headers else first
            message = f"Line {first.line} and line {other.line} both look like the header, so the first may be a title."
            fix = f"Remove the title, or name the column with {column_key}=NAME."
            raise RequestError(Problem(str(path), message, fix))
    return first


def _could_head(other: _Header, first: _Header, head: list[str]) -> bool:
    """Whether a line just below the first header looks like a header too."""
    names = [name.strip() for name in other.names if name.strip()]
    is_in_a_cell = any(line.count('"') % 2 for line in head[first.line : other.line])
    if is_in_a_cell or not all(map(_A_FEW_WORDS.fullmatch, names)):
        return False
    if len(list(filter(str.strip, first.names))) > 1:
        return all(map(_ONE_WORD.fullmatch, names)) and bool(_text_columns(names, None))
    return bool(_text_columns(names, None)) or (len(names) > 1 and f"{other.separator} " not in head[other.line - 1])
