"""Reads a YAML file as pure data: no aliases, tags or interpolation, and of bounded size."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hyperquant.core.errors import Problem, RequestError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 8
MAX_VALUES = 10_000
_QUOTE_PATTERNS = 'A pattern that starts with * needs quotes: "*lm_head*".'
SUFFIXES = (".yaml", ".yml")
_SHORTEST = {"recipe": "scheme: fp8", "GPU profile": "defaults: [mi300x]"}


def files_in(folder: Path) -> dict[str, Path]:
    """Return the YAML files in a folder, by their names in lower case. A folder that does not exist has none."""
    paths = [path for path in sorted(folder.glob("*")) if path.suffix.lower() in SUFFIXES and path.is_file()]
    return {path.stem.lower(): path.resolve() for path in paths}


def read_mapping(path: Path, label: str, kind: str = "recipe") -> dict[Any, Any]:
    """Return the mapping in a YAML file, or raise a RequestError that calls the file `label`, and a `kind`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(_unreadable(error, label, kind)) from error
    return _parse(content, label, kind)


def plain_copy(recipe: Mapping[str, Any], label: str) -> dict[Any, Any]:
    """Return a recipe that a program has built, as it would be read from a file, and held to the same limits."""
    try:
        content = yaml.safe_dump(json.loads(json.dumps(recipe, default=_plain_value)), sort_keys=False)
    except (TypeError, ValueError, RecursionError) as error:
        fix = "Use only text, paths, numbers, lists and dicts."
        raise RequestError(Problem(label, f"It is not plain data: {first_line(error)}.", fix)) from error
    try:
        return _parse(content.encode(), label, "recipe")
    except RequestError as error:
        # The numbers of lines that the caller never saw would only confuse.
        raise RequestError(*[Problem(label, found.message, found.fix) for found in error.problems]) from error


def _plain_value(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _parse(content: bytes, label: str, kind: str) -> dict[Any, Any]:
    if len(content) > MAX_BYTES:
        raise RequestError(Problem(label, "It is over the limit of 1 MB.", "Shorten it with patterns."))
    try:
        problems = _check_is_plain(content, label, kind)
        if problems:
            raise RequestError(*problems)
        data = yaml.load(content, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        where = _place(label, error.context_mark or error.problem_mark)
        # YAML takes a value that starts with * for an alias.
        fix = _QUOTE_PATTERNS if "alias" in str(error.context) else "Check its quotes, and indent with spaces."
        raise RequestError(Problem(where, f"This is not valid YAML: {error.problem}.", fix)) from error
    except (ValueError, yaml.YAMLError) as error:
        raise RequestError(_unreadable(error, label, kind)) from error
    if not isinstance(data, dict):
        raise RequestError(Problem(label, "It holds no keys.", f"The shortest {kind} is `{_SHORTEST[kind]}`."))
    return data


def _unreadable(error: Exception, label: str, kind: str) -> Problem:
    return Problem(label, f"It cannot be read: {first_line(error)}.", f"A {kind} is a YAML file saved as UTF-8.")


def _place(label: str, mark: Any) -> str:
    """Return FILE:LINE for one of the parser's marks, or only the file if there is no mark."""
    if mark is None:
        return label
    return f"{label}:{mark.line + 1}"


def _check_is_plain(content: bytes, label: str, kind: str) -> list[Problem]:
    """Return a problem for each thing that such a file may not hold.

    This looks at the parser's events, since escapes can hide anything from a search of the raw text.
    """
    problems = []
    open_collections: list[_Collection] = []
    for count, event in enumerate(yaml.parse(content, yaml.CSafeLoader)):
        where = _place(label, event.start_mark)
        if count > MAX_VALUES:
            problems.append(Problem(where, f"It holds over {MAX_VALUES:,} values.", "Shorten it with patterns."))
            break
        if isinstance(event, yaml.CollectionEndEvent):
            open_collections.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        if event.anchor:
            problems.append(Problem(where, f"A {kind} may not use YAML anchors or aliases.", _QUOTE_PATTERNS))
            break
        if getattr(event, "tag", None):
            problems.append(Problem(where, f"A {kind} may not use YAML tags.", "Write the plain value."))

        text = event.value if isinstance(event, yaml.ScalarEvent) else None
        if text and ("${" in text or "\0" in text):
            problems.append(Problem(where, f"A {kind} may not use ${{…}} or NUL characters.", "Write the plain value."))
        if open_collections and open_collections[-1].repeats_key(text):
            problems.append(Problem(where, f"The key {text} is given twice.", "Keep one."))

        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_Collection(is_mapping=isinstance(event, yaml.MappingStartEvent)))
            if len(open_collections) > MAX_DEPTH:
                fix = f"No {kind} needs more than 3."
                problems.append(Problem(where, f"It is nested more than {MAX_DEPTH} deep.", fix))
                break
    return problems


class _Collection:
    """An open list or mapping, whose children arrive one by one."""

    def __init__(self, is_mapping: bool) -> None:
        self._is_mapping = is_mapping
        self._children = 0
        self._keys: set[str] = set()

    def repeats_key(self, child: str | None) -> bool:
        """Take the next child, which is None unless it is a scalar, and return whether it is a key seen before."""
        self._children += 1
        # A mapping's children are a key, a value, a key, and so on.
        is_key = self._is_mapping and self._children % 2 == 1
        if not is_key or child is None:
            return False
        repeated = child in self._keys
        self._keys.add(child)
        return repeated
