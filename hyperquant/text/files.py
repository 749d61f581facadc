"""Reads the rows of a local text file."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.text import delimited, layouts
from hyperquant.text.notes import Notes

RUNNING_TEXT = (".txt", ".md")
SUFFIXES = (*RUNNING_TEXT, ".jsonl", ".json", ".csv", ".tsv", ".parquet")
_BYTES_LOOKED_AT = 4096
# UTF-16 has a zero byte in each space and line end, whatever the script. UTF-8 text has a stray one at most.
_MOST_ZERO_BYTES = 0.02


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
                yield from layouts.rows_of(_json(file, path), column, notes)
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
    if layouts.is_one_row(only, column):
        return iter([only])
    return iter(layouts.rows_of(only, column, notes))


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
