"""Finds the rows of a user's own task that cannot be scored, and names each by its file."""

import csv
import glob
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.text.files import json_lines

_FIX = "Correct the row, or remove it."
_PARTS = ("doc_to_text", "doc_to_target", "doc_to_choice", "description")


def require_readable_files(config: dict[str, Any]) -> None:
    """Raises RequestError if one of the local JSON files in a task's config is malformed, or any has no rows."""
    for file in _files_in((config.get("dataset_kwargs") or {}).get("data_files")):
        if not _numbers_of_rows(file):
            raise RequestError(Problem(str(file), "This data file of a task has no rows.", "Add some."))


def row_problems(task: Any) -> Iterator[Problem]:
    """Yields a problem for each row that would fail, or be fed or scored wrongly, once the model is made."""
    config = task.config
    templates = [part for part in (getattr(config, name) for name in _PARTS) if isinstance(part, str)]
    required = {column for template in templates for column in _columns_printed(template)}
    for index, row in enumerate(task.eval_docs):
        empty = sorted(column for column in required if column in row and row[column] is None)
        try:
            fault = f"Its {empty[0]} is null or missing." if empty else _wrong_answer(task, row)
        except Exception as error:  # A template is a program, and may raise anything.
            fault = f"The task's templates fail on it: {first_line(error)}."
        if fault:
            yield Problem(_place_of(task, index), fault, _FIX)


def _columns_printed(template: str) -> set[str]:
    """A template is a column's name, or Jinja. A column that it tests first, or gives a default, may be null."""
    if "{" not in template:
        return {template}
    tree = jinja2.Environment().parse(template)
    conditions = [node.test for node in tree.find_all((nodes.If, nodes.CondExpr))]  # type: ignore[attr-defined]
    conditions += [*tree.find_all(nodes.Or), *(node for node in tree.find_all(nodes.Filter) if node.name == "default")]
    tested = {name.name for condition in conditions for name in nodes.Output([condition]).find_all(nodes.Name)}
    return {name.name for name in tree.find_all(nodes.Name)} - tested


def _wrong_answer(task: Any, row: dict[str, Any]) -> str | None:
    text, target = task.doc_to_text(row), task.doc_to_target(row)
    if task.config.output_type != "multiple_choice":
        return None
    choices = task.doc_to_choice(row)
    if None in choices:
        return "One of its choices is null."
    answer = text if task.multiple_input else target
    for one in answer if isinstance(answer, list) else [answer]:
        if one not in choices and one not in range(len(choices)):
            return f"Its answer is none of its {len(choices)} choices, nor the number of one, counted from 0."
    return None


def _place_of(task: Any, index: int) -> str:
    """The file and the row of a task's document, or else its number, where code has changed the rows."""
    config = task.config
    files = (config.dataset_kwargs or {}).get("data_files")
    if isinstance(files, dict):
        files = files.get(config.test_split or config.validation_split)
    places = [f"{file}, row {number}" for file in _files_in(files) for number in _numbers_of_rows(file)]
    if len(places) == len(task.eval_docs):
        return places[index]
    return f"{config.task}, row {index + 1}"


def _files_in(patterns: Any) -> list[Path]:
    if isinstance(patterns, dict):
        patterns = list(patterns.values())
    if isinstance(patterns, list):
        return [file for pattern in patterns for file in _files_in(pattern)]
    matches = glob.glob(patterns, recursive=True) if isinstance(patterns, str) else ()  # noqa: PTH207 (it is absolute)
    return [Path(match) for match in sorted(matches) if re.search(r"\.(jsonl?|csv|tsv)$", match)]


def _numbers_of_rows(file: Path) -> list[int]:
    """In a file with one value on each line, they are the lines' numbers."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        if file.suffix in (".csv", ".tsv"):
            return list(range(1, sum(1 for row in csv.reader(lines) if row)))
        with suppress(ValueError):
            whole = json.load(lines)
            return list(range(1, len(whole) + 1)) if isinstance(whole, list) else [1]
        lines.seek(0)
        return [number for number, row in enumerate(json_lines(lines, file), start=1) if row is not None]
