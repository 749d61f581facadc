"""Reads a YAML file as pure data: no aliases, tags or interpolation, and of bounded size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hyperquant.core.errors import Problem, RequestError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 8
MAX_VALUES = 10_000
_QUOTE_PATTERNS = 'A pattern that starts with * needs quotes: "*lm_head*".'


def read_mapping(path: Path, label: str) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise RequestError(Problem(label, "It is over the limit of 1 MB.", "Shorten it with patterns."))
        if problems := [Problem(f"{label}:{line}", *words) for line, *words in _breaches(content)]:
            raise RequestError(*problems)
        data = yaml.load(content, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        starts_with_star = "alias" in str(error.context)
        fix = _QUOTE_PATTERNS if starts_with_star else "Check its quotes, and indent with spaces."
        where = f"{label}:{mark.line + 1}" if mark else label
        raise RequestError(Problem(where, f"This is not valid YAML: {error.problem}.", fix)) from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        fix = "A recipe is a YAML file saved as UTF-8."
        raise RequestError(Problem(label, f"It cannot be read: {first_line(error)}.", fix)) from error
    if not isinstance(data, dict):
        raise RequestError(Problem(label, "It holds no keys.", "The shortest recipe is `scheme: fp8`."))
    return data


def _breaches(content: bytes) -> Iterator[tuple[int, str, str]]:
    """Judges the parser's events, since escapes can hide anything from a search of the raw text."""
    open_collections: list[_Collection] = []
    for count, event in enumerate(yaml.parse(content, yaml.CSafeLoader)):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if count > MAX_VALUES:
            yield line, f"It holds over {MAX_VALUES:,} values.", "Shorten it with patterns."
            return
        if isinstance(event, yaml.CollectionEndEvent):
            open_collections.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        if event.anchor:
            yield line, "A recipe may not use YAML anchors or aliases.", _QUOTE_PATTERNS
            return
        if getattr(event, "tag", None):
            yield line, "A recipe may not use YAML tags.", "Write the plain value."
        text = event.value if isinstance(event, yaml.ScalarEvent) else None
        if text and ("${" in text or "\0" in text):
            yield line, "A recipe may not use ${…} or NUL characters.", "Write the plain value."
        if open_collections and open_collections[-1].repeats_key(text):
            yield line, f"The key {text} is given twice.", "Keep one."
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_Collection(isinstance(event, yaml.MappingStartEvent)))
            if len(open_collections) > MAX_DEPTH:
                yield line, f"It is nested more than {MAX_DEPTH} deep.", "No recipe needs more than 3."
                return


class _Collection:
    """An open list or mapping, whose children arrive one by one."""

    def __init__(self, is_mapping: bool) -> None:
        self._is_mapping = is_mapping
        self._children = 0
        self._keys: set[str] = set()

    def repeats_key(self, child: str | None) -> bool:
        self._children += 1
        if not self._is_mapping or self._children % 2 == 0 or child is None:
            return False
        repeated = child in self._keys
        self._keys.add(child)
        return repeated
