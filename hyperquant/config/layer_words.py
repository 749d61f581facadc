"""Turns what a request in words says of layers into a recipe's patterns. conf/words.yaml lists the everyday words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import Any

from hyperquant.config.recipes import laid_over
from hyperquant.core.conf import read_conf

REST = "rest"
"""The word for all the layers that no other clause names."""
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_AT_AN_END = rf"(first|last)(?:[ :](\d{{1,3}}|{'|'.join(_NUMBERS)}))?(?: (?:layer|block)s?)?"
_BY_NUMBER = r"(?:(?:layer|block)s? )?(\d{1,3})(?:(?:-| to )(\d{1,3}))?"


def plain(phrase: str) -> str:
    """Returns a phrase as the vocabulary spells it."""
    return re.sub(r"[-_ ]+", " ", phrase.lower()).replace("\u2019", "'")


@cache
def everyday_words() -> dict[str, tuple[str, ...]]:
    """Returns the roles that each everyday word for layers means."""
    return {word: tuple(entry["roles"]) for entry in read_conf("words")["layers"] for word in entry["words"]}


def patterns_of(word: str) -> tuple[str, ...]:
    """Returns the patterns that an everyday word or some blocks mean, and none for a module's own name."""
    at_an_end = re.fullmatch(_AT_AN_END, word.lower())
    if at_an_end:
        count = at_an_end[2] or "1"
        return (f"{at_an_end[1]}:{_NUMBERS.index(count) + 1 if count in _NUMBERS else count}",)
    by_number = re.fullmatch(_BY_NUMBER, word.lower())
    if by_number:
        first, last = sorted([int(by_number[1]), int(by_number[2] or by_number[1])])
        return tuple(f"*layers.{block}" for block in range(first, last + 1))
    return everyday_words().get(plain(word), ())


@dataclass
class LayerClauses:
    """What a request says of layers, in its own words for them."""

    only: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    schemes: dict[str, str] = field(default_factory=dict)

    def meanings(self) -> dict[str, tuple[str, ...]]:
        """Returns each word's patterns. A word gives up the roles that a narrower one names."""
        words = {word: patterns_of(word) for word in (*self.only, *self.excluded, *self.schemes)}
        meanings = {}
        for word, patterns in words.items():
            narrower = {each for others in words.values() if set(others) < set(patterns) for each in others}
            meanings[word] = tuple(each for each in patterns if each not in narrower)
            if not patterns:
                meanings[word] = (word if "*" in word else f"*{word.lower()}",)
        return meanings

    def recipe_keys(self, scheme: str | None, base: Mapping[str, Any], is_scheme_fixed: bool) -> dict[str, Any]:
        """Returns the keys to lay over the recipe `base`, given the words' `scheme` for the whole model, if any.

        A goal or an override may have fixed that scheme. If nothing gives one, just the named layers are quantized.
        """
        meanings = self.meanings()
        has_scheme = bool(scheme or base.get("scheme") or is_scheme_fixed)
        included = [pattern for word in self.only for pattern in meanings[word]]
        # The last pattern that matches a layer wins, and a module's name or a block says more than a role does.
        in_order = sorted(self.schemes, key=lambda word: not set(meanings[word]) <= set(patterns_of(REST)))
        layers = {pattern: self.schemes[word] for word in in_order if word != REST for pattern in meanings[word]}
        leaves_the_rest = REST in self.excluded and bool(layers or included)

        if REST in self.schemes and not has_scheme:
            scheme = self.schemes[REST]
        elif REST in self.schemes:
            # The layers that the recipe names are no part of the rest.
            of_recipe = dict.fromkeys(base.get("include_layers", ()), scheme or base.get("scheme"))
            of_recipe = {pattern: name for pattern, name in of_recipe.items() if name} | base.get("layers", {})
            layers = laid_over(laid_over(dict.fromkeys(meanings[REST], self.schemes[REST]), of_recipe), layers)
        elif layers and not scheme and not (has_scheme and included) and (leaves_the_rest or not has_scheme):
            scheme = next(iter(layers.values()))
            leading = list(takewhile(lambda pattern: layers[pattern] == scheme, layers))
            included = leading + included
            # A fixed scheme, or the recipe's own patterns, would beat the first clause's.
            if not is_scheme_fixed and not base.get("layers"):
                layers = {pattern: name for pattern, name in layers.items() if pattern not in leading}
            if is_scheme_fixed:
                scheme = None

        excluded = [word for word in self.excluded if word != REST or not leaves_the_rest]
        keys = {
            "scheme": scheme,
            "include_layers": included,
            "exclude_layers": [pattern for word in excluded for pattern in meanings[word]],
            "layers": layers,
        }
        return {key: value for key, value in keys.items() if value}
