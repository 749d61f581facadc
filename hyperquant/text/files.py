"""Reads the rows of a local text file."""

import csv
import json
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.text.rows import CHAT_COLUMNS, TEXT_COLUMNS

RUNNING_TEXT = (".txt", ".md")
SUFFIXES = (*RUNNING_TEXT, ".jsonl", ".json", ".csv", ".tsv", ".parquet")
_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 20


def read_rows(path: Path, column: str | None) -> Iterator[Any]:
    """Yield the rows of a file, read as its suffix says, or raise RequestError if it is malformed.

    `column` names the text column, by which the header of a CSV file is found.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            if suffix in RUNNING_TEXT:
                yield from file
            elif suffix == ".jsonl":
                yield from _json_lines(file, path)
            elif suffix == ".json":
                yield from _json(file, path)
            else:
                yield from _csv(file, path, column)
    except UnicodeDecodeError as error:
        raise RequestError(Problem(str(path), "It is not UTF-8 text.", "Save it as UTF-8.")) from error
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        problem = Problem(str(path), f"It cannot be read as {suffix[1:]}: {first_line(error)}.", "Correct the file.")
        raise RequestError(problem) from error


def read_lines(path: Path) -> Iterator[str]:
    """Return the lines of a running text, or raise RequestError if the file is of another type."""
    if path.suffix.lower() not in RUNNING_TEXT:
        raise RequestError(Problem(str(path), "It is not a running text.", "Name a .txt file."))
    return read_rows(path, None)


def _parquet(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(path).iter_batches(batch_size=256):
        yield from batch.to_pylist()


def _json_lines(file: TextIO, path: Path) -> Iterator[Any]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            # An empty row keeps the rows' numbers equal to the lines'.
            yield None
            continue
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            fix = "A .jsonl file has one JSON value on each line."
            raise RequestError(Problem(f"{path}:{number}", f"This is not JSON: {error.msg}.", fix)) from error


def _json(file: TextIO, path: Path) -> list[Any]:
    try:
        data = json.load(file)
    except json.JSONDecodeError as error:
        fix = "If it has one value on each line, name it .jsonl."
        raise RequestError(Problem(f"{path}:{error.lineno}", f"This is not JSON: {error.msg}.", fix)) from error
    if isinstance(data, list):
        return data
    if isinstance(data, dict):
        # The rows may be wrapped, as in {"data": [...]}; any other object is one row.
        keys_of_lists = [key for key, value in data.items() if isinstance(value, list)]
        if len(keys_of_lists) == 1 and keys_of_lists[0].lower() not in CHAT_COLUMNS:
            return list(data[keys_of_lists[0]])
    return [data]


def _csv(file: TextIO, path: Path, column: str | None) -> Iterator[Any]:
    csv.field_size_limit(2**30)
    header, separator = _read_header(file, path, column)
    for fields in csv.reader(file, delimiter=separator, skipinitialspace=True):
        if len(header) == 1:
            # With one column, nobody quotes the commas in the text.
            fields = [", ".join(fields)]
        elif any(fields[len(header) :]):
            raise csv.Error(f"a row has more cells than the header; quote text that holds '{separator}'")
        yield dict(zip_longest(header, fields[: len(header)], fillvalue=""))


def _read_header(file: TextIO, path: Path, column: str | None) -> tuple[list[str], str]:
    """Read up to the first line that names the text column, and return its names and its separator."""
    wanted = set(TEXT_COLUMNS)
    if column:
        wanted = {column.lower()}
    for line in islice(file, _MOST_LINES_ABOVE_HEADER):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for name in header:
                if name.strip().lower() in wanted:
                    return header, separator
    fix = "Give it a header row with a column named text, or choose a column with the recipe's `column`."
    raise RequestError(Problem(str(path), f"No header names the column {column or 'text'}.", fix))
