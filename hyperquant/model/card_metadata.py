"""Reads the YAML at the top of a model card."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config.plain_yaml import MAX_BYTES, MAX_VALUES
from hyperquant.core.errors import Problem, RequestError

FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---\n*", re.DOTALL)


def card_metadata(card: Path) -> dict[str, Any]:
    """Returns the card's keys, or none if it has no valid YAML. Raises RequestError if its aliases make it huge."""
    if not card.is_file():
        return {}
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        found = FRONT_MATTER.match(file.read(MAX_BYTES))
    try:
        if not found or not isinstance(root := yaml.compose(found[1], yaml.SafeLoader), yaml.MappingNode):
            return {}
        # Without aliases, each value takes a character at least.
        if _has_more_values(root, MAX_VALUES + len(found[1])):
            message = f"Its YAML's aliases stand for over {MAX_VALUES:,} values."
            raise RequestError(Problem(str(card), message, "Write the values out, or remove them."))
        return dict(yaml.safe_load(found[1]))
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # The card itself is kept and linked, licence and all.


def _has_more_values(root: yaml.Node, limit: int) -> bool:
    waiting = [root]
    count = 0
    while waiting and count <= limit:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else list(chain.from_iterable(node.value))
            waiting += children
            count += len(children)
    return count > limit
