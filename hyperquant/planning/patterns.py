"""Finds the layers that a recipe's pattern means."""

import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase, translate
from functools import cached_property
from itertools import chain

from hyperquant.core.errors import Problem, RequestError, shorten, some
from hyperquant.core.spelling import misspelt, nearest
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern, common_name

ROLE_WORDS = ("attention", "mixer", "mlp", "experts", "shared_experts", "router", "head", "mtp")
_BLOCKS_AT_AN_END = re.compile(r"(first|last): ?(\d{1,6})", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
EXPRESSION = "re:"
"""A pattern that starts with this is a regular expression, which must match at the start of a layer's name."""
_MOST_SECONDS_FOR_A_MATCH = 1


class Names:
    """Every name by which a pattern can mean a layer: its tensor's, its module's, and those of its parents.

    A role's word means the layers that have that role, and first:N and last:N those of N blocks.
    """

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._found: dict[str, frozenset[Layer] | None] = {}

    def find(self, pattern: str) -> frozenset[Layer] | None:
        """The layers meant, which may be none (as for a norm); None if no name matches at all."""
        if pattern not in self._found:
            self._found[pattern] = self._search(pattern)
        return self._found[pattern]

    def find_all(self, patterns: Iterable[str]) -> set[Layer]:
        """The layers that any of the patterns means."""
        return set(chain.from_iterable(self.find(pattern) or () for pattern in patterns))

    def hint(self, pattern: str) -> str:
        """A sentence on what a pattern that matches no layer may have meant, or else on what the model has."""
        word = pattern.removeprefix(EXPRESSION).strip("*.$")
        role = misspelt(word, ROLE_WORDS)
        if role and not self.find(role[0]):
            return f"The model has no {role[0].replace('_', ' ')}."
        if role:
            return f"Did you mean the role {role[0]}, with no * around it?"
        shapes = set()
        for shape in {as_pattern(name) for name, layers in self._layers.items() if layers}:
            shapes.update(_with_parents(shape))
        by_tail = {}
        for name in sorted(shapes):
            if not name.endswith((".weight", "*")):
                tail = name.split(".")[-word.count(".") - 1 :]
                by_tail[".".join(tail).lower()] = name
        close = [by_tail[tail] for tail in nearest(word, by_tail)]
        if close:
            return f"The nearest layers are {', '.join(close)}."
        ends = dict.fromkeys(layer.leaf for layer in self._anatomy.layers if layer.can_be_quantized)
        return f"Its layers' names end in {some(ends, 12)}."

    @cached_property
    def _layers(self) -> dict[str, list[Layer]]:
        """The layers under each whole name of a tensor or a weight."""
        layers: dict[str, list[Layer]] = defaultdict(list)
        for tensor in chain(self._anatomy.outside, *self._anatomy.blocks):
            layers[tensor] = []
        for layer in self._anatomy.layers:
            # A tied head has no tensor of its own: a pattern for the embedding does not mean the head.
            names = {layer.weight_name, common_name(layer.weight_name)}
            # transformers nests a language model beside a tower the other way round.
            if layer.name.startswith("language_model.model."):
                names.add(layer.weight_name.replace("language_model.model.", "model.language_model."))
            if layer.is_stacked:
                names.add(layer.tensor)
            for name in names:
                layers[name].append(layer)
        return layers

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._layers)

    def _search(self, pattern: str) -> frozenset[Layer] | None:
        if pattern.startswith(EXPRESSION):
            matches = expression_of(pattern)
            matched = [it for it in self._layers if it.endswith(".weight") and matches(it.removesuffix(".weight"))]
        elif pattern in self._layers or self._starting_with(f"{pattern}."):
            matched = [pattern, *self._starting_with(f"{pattern}.")]
        elif pattern.lower() in ROLE_WORDS:
            return frozenset(layer for layer in self._anatomy.layers if layer.role == pattern.lower())
        elif at_an_end := _BLOCKS_AT_AN_END.fullmatch(pattern):
            blocks, count = range(len(self._anatomy.blocks)), int(at_an_end[2])
            meant = blocks[:count] if at_an_end[1].lower() == "first" else blocks[::-1][:count]
            return frozenset(chain.from_iterable(map(self._anatomy.layers_in, meant)))
        else:
            matched = self._matching(pattern)
        return frozenset(chain.from_iterable(self._layers.get(name, ()) for name in matched)) if matched else None

    def _matching(self, pattern: str) -> list[str]:
        """A search's recipe has patterns for each block, so each is tried only on the names that start as it does."""
        candidates = self._starting_with(_WILDCARD.split(pattern)[0])
        as_the_name = re.compile(translate(pattern))
        as_a_parent = re.compile(translate(f"{pattern}.*"))
        return [*filter(as_the_name.match, candidates), *filter(as_a_parent.match, candidates)]

    def _starting_with(self, prefix: str) -> list[str]:
        names = self._sorted_names
        return names[bisect_left(names, prefix) : bisect_left(names, prefix + chr(sys.maxunicode))]


def expression_of(pattern: str) -> Callable[[str], bool]:
    """The test of a name against a `re:` pattern. Raises RequestError if it is malformed, or would take for ever."""
    import regex  # Unlike re, it can give up on an expression that backtracks without end.

    try:
        compiled = regex.compile(pattern.removeprefix(EXPRESSION))
    except regex.error as error:
        problem = Problem(shorten(pattern), f"It is no regular expression: {error}.", "Correct it.")
        raise RequestError(problem) from error

    def matches(name: str) -> bool:
        try:
            return bool(compiled.match(name, timeout=_MOST_SECONDS_FOR_A_MATCH))
        except TimeoutError as error:
            problem = Problem(shorten(pattern), "It takes too long to match.", "Nest fewer repeats in it.")
            raise RequestError(problem) from error

    return matches


def matches_any(tensor: str, patterns: Iterable[str]) -> bool:
    """Whether one of the patterns means this tensor, which need be no layer's."""
    for pattern in patterns:
        if pattern.startswith(EXPRESSION) and expression_of(pattern)(tensor.removesuffix(".weight")):
            return True
        if any(fnmatchcase(name, pattern) for name in _with_parents(tensor)):
            return True
    return False


def _with_parents(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words) + 1)]
