"""Reads the rows of a CSV or TSV file."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from hyperquant.core.errors import Problem, RequestError
from hyperquant.text.columns import by_plain_name, named_columns, plain_name, usual_columns
from hyperquant.text.notes import Notes

_SEPARATORS = ",;\t|"
# With one column, nobody quotes the commas in the text, so it is read with a separator that no text holds.
_NO_SEPARATOR = "\x1f"
_MOST_LINES_ABOVE_HEADER = 20
_MOST_LINES_OF_TITLE = 4
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")
_LONGEST_CELL = 2**30
_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Header:
    index: int
    separator: str
    names: list[str]


def read_table(file: TextIO, path: Path, column: str | None, notes: Notes) -> Iterator[dict[str, Any]]:
    """Yield the rows under the header, or raise RequestError if the header or a row's quotes are in doubt."""
    head = list(islice(file, _MOST_LINES_ABOVE_HEADER + _MOST_LINES_OF_TITLE))
    header = _find_header(head, path, column, notes.column_key)
    if "".join(head[: header.index]).strip(f" \n{_SEPARATORS}"):
        notes.warn(f"The header is on line {header.index + 1}, and the lines above it were left out as a title.")
    separator = header.separator
    if len(header.names) == 1:
        separator = _NO_SEPARATOR

    lines = chain(head[header.index + 1 :], file)
    number = header.index + 2
    while True:
        record, cells = _next_record(lines, separator)
        if not record:
            return
        where = f"{path}:{number}"
        number += record.count("\n")
        if not _is_well_quoted(record, separator):
            cells = _unquoted_cells(record, separator, where, notes.column_key)
        if any(map(str.strip, cells[len(header.names) :])):
            fix = f"Quote text that holds {separator!r}. If the header is another line, set {notes.column_key}=NAME."
            raise RequestError(Problem(where, "The row has more cells than the header.", fix))
        yield by_plain_name(zip_longest(header.names, cells[: len(header.names)], fillvalue=""))


def _cells(lines: Iterable[str], separator: str, strict: bool = False) -> list[str]:
    """Return the cells of the first record in `lines`."""
    # The limit belongs to the whole process, so it is raised only for the moment.
    with _LIMIT_LOCK:
        limit = csv.field_size_limit(_LONGEST_CELL)
        try:
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), [])
        finally:
            csv.field_size_limit(limit)


def _next_record(lines: Iterator[str], separator: str) -> tuple[str, list[str]]:
    """Return the next record as it is written, which is "" at the end of the file, and its cells."""
    taken = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    cells = _cells(remembered(), separator)
    record = "".join(taken)
    if '"' not in record:
        # The reader skips the spaces that a cell starts with, which may be code's indentation.
        cells = record.rstrip("\n").split(separator)
    return record, cells


def _is_well_quoted(record: str, separator: str) -> bool:
    unpadded = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', record)
    try:
        _cells([unpadded], separator, strict=True)
    except csv.Error:
        return False
    return True


def _unquoted_cells(record: str, separator: str, where: str, column_key: str) -> list[str]:
    """Return the cells of a line whose quotation marks are part of its text, as in `"Yes" he said`."""
    line = record.rstrip("\n")
    cells = line.split(separator)
    if "\n" in line or any(cell.count('"') % 2 for cell in cells):
        message = "A quote opens in this row and is not closed at the end of its cell, so rows could run together."
        fix = f'Close it, and write a quote inside a cell as "". If the header is another line, set {column_key}=NAME.'
        raise RequestError(Problem(where, message, fix))
    return cells


def _find_header(head: list[str], path: Path, column: str | None, column_key: str) -> _Header:
    """Return the first line that names the text's columns, unless it may be a title above the real header."""
    for index in range(min(len(head), _MOST_LINES_ABOVE_HEADER)):
        header = _as_header(head, index, column)
        if header is None:
            continue
        rival = _rival(head, header)
        if rival is None:
            return header
        if column:
            return _as_header(head, rival, column) or header
        message = f"Line {index + 1} and line {rival + 1} both look like the header, so the first may be a title."
        raise RequestError(Problem(str(path), message, f"Remove the title, or name the column with {column_key}=NAME."))
    fix = f"Give it a header row with a column named text, or choose a column with {column_key}=NAME."
    raise RequestError(Problem(str(path), f"No header names the column {column or 'text'}.", fix))


def _as_header(head: list[str], index: int, column: str | None) -> _Header | None:
    for separator in _SEPARATORS:
        names = _cells([head[index]], separator)
        present = by_plain_name(zip(names, names, strict=True))
        if column and named_columns(column, present):
            return _Header(index, separator, names)
        if not column and usual_columns(present):
            return _Header(index, separator, names)
    return None


def _rival(head: list[str], header: _Header) -> int | None:
    """Return the index of a line just below the header that looks like a header too, or None."""
    has_one_name = len(_filled(header.names)) == 1
    for index in range(header.index + 1, min(len(head), header.index + 1 + _MOST_LINES_OF_TITLE)):
        if head[index].count('"') % 2:
            # The next lines are inside a cell.
            return None
        other = _as_header(head, index, None)
        if other and _are_names(other.names) and (has_one_name or not _may_be_a_row(other, header, head)):
            return index
        if has_one_name and _heads_a_table(head[index:]):
            return index
    return None


def _may_be_a_row(other: _Header, header: _Header, head: list[str]) -> bool:
    """Tell whether a line that holds a word such as "text" is written as a row under this header would be."""
    if other.separator != header.separator or len(other.names) != len(header.names):
        return False
    if (", " in head[header.index]) != (", " in head[other.index]) or not _are_names(header.names):
        return False
    for name, cell in zip(header.names, other.names, strict=True):
        if name.strip() and plain_name(name) == plain_name(cell):
            return False
    return True


def _heads_a_table(lines: list[str]) -> bool:
    """Tell whether the first line is several names of any kind, and the next row has as many cells."""
    for separator in _SEPARATORS:
        names = _cells(lines, separator)
        if len(_filled(names)) < 2 or not _are_names(names) or f"{separator} " in lines[0]:
            continue
        if len(_cells(filter(str.strip, lines[1:]), separator)) == len(names):
            return True
    return False


def _are_names(cells: list[str]) -> bool:
    return all(map(_COLUMN_NAME.fullmatch, _filled(cells)))


def _filled(cells: list[str]) -> list[str]:
    return list(filter(None, map(plain_name, cells)))
