"""Reads a YAML file as pure data: no aliases, tags or interpolation, and of bounded size."""

from pathlib import Path
from typing import Any

import yaml

from hyperquant.core.errors import Problem, RequestError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 8
MAX_VALUES = 10_000
_QUOTE_PATTERNS = 'A pattern that starts with * needs quotes: "*lm_head*".'


def read_mapping(path: Path, label: str) -> dict[Any, Any]:
    """Return the mapping in a YAML file, or raise a RequestError that calls the file `label`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise RequestError(Problem(label, "It is over the limit of 1 MB.", "Shorten it with patterns."))
        problems = _check_is_plain(content, label)
        if problems:
            raise RequestError(*problems)
        data = yaml.load(content, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        raise RequestError(_syntax_problem(error, label)) from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        fix = "A recipe is a YAML file saved as UTF-8."
        raise RequestError(Problem(label, f"It cannot be read: {first_line(error)}.", fix)) from error
    if not isinstance(data, dict):
        raise RequestError(Problem(label, "It holds no keys.", "The shortest recipe is `scheme: fp8`."))
    return data


def _syntax_problem(error: yaml.MarkedYAMLError, label: str) -> Problem:
    where = _place(label, error.context_mark or error.problem_mark)
    fix = "Check its quotes, and indent with spaces."
    # YAML takes a value that starts with * for an alias.
    if "alias" in str(error.context):
        fix = _QUOTE_PATTERNS
    return Problem(where, f"This is not valid YAML: {error.problem}.", fix)


def _place(label: str, mark: Any) -> str:
    """Return FILE:LINE for one of the parser's marks, or only the file if there is no mark."""
    if mark is None:
        return label
    return f"{label}:{mark.line + 1}"


def _check_is_plain(content: bytes, label: str) -> list[Problem]:
    """Return a problem for each thing that a recipe may not hold.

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
            problems.append(Problem(where, "A recipe may not use YAML anchors or aliases.", _QUOTE_PATTERNS))
            break
        if getattr(event, "tag", None):
            problems.append(Problem(where, "A recipe may not use YAML tags.", "Write the plain value."))

        text = None
        if isinstance(event, yaml.ScalarEvent):
            text = event.value
        if text and ("${" in text or "\0" in text):
            problems.append(Problem(where, "A recipe may not use ${…} or NUL characters.", "Write the plain value."))
        if open_collections and open_collections[-1].repeats_key(text):
            problems.append(Problem(where, f"The key {text} is given twice.", "Keep one."))

        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_Collection(is_mapping=isinstance(event, yaml.MappingStartEvent)))
            if len(open_collections) > MAX_DEPTH:
                fix = "No recipe needs more than 3."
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
