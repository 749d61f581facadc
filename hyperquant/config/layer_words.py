"""What a request's words for layers mean: the end of a module's name, or roles. conf/words.yaml lists them."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from hyperquant.core.conf import read_conf

_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_AT_AN_END = rf"(first|last)(?:[ :](\d{{1,3}}|{'|'.join(_NUMBERS)}))?(?: (?:layer|block)s?)?"
_BY_NUMBER = r"(?:(?:layer|block)s? )?(\d{1,3})(?:(?:-| to )(\d{1,3}))?"
_ALL_ROLES = ("attention", "mixer", "mlp", "experts", "shared_experts")

LayerWords = Mapping[str, str]
"""The everyday word behind each of a request's patterns that has one."""


class Meaning(NamedTuple):
    """What an everyday word means, as a recipe says it, and the words that can mean nothing else."""

    roles: tuple[str, ...]
    plain_words: str


def phrases() -> str:
    """Return a regular expression for the ways of naming layers that take several words."""
    listed = [word for word in _meanings() if " " in word]
    return "|".join([*listed, _AT_AN_END, _BY_NUMBER, rf"(?:{'|'.join(single_words())}|\w+_proj) weights"])


def single_words() -> list[str]:
    """Return the everyday words for layers that are one word."""
    return [word for word in _meanings() if " " not in word]


def is_a_name(word: str) -> bool:
    """Whether a word is a pattern, or looks like a module's name."""
    return bool(re.search(r"[_.*]", word))


def meaning_of(word: str) -> Meaning | None:
    """Return what an everyday word means, or None for a module's own name or a pattern."""
    word = word.lower()
    at_an_end = re.fullmatch(_AT_AN_END, word)
    if at_an_end:
        end, count = at_an_end[1], at_an_end[2] or "1"
        if count in _NUMBERS:
            count = str(_NUMBERS.index(count) + 1)
        return Meaning((f"{end}:{count}",), f"{end} {count} blocks")
    by_number = re.fullmatch(_BY_NUMBER, word)
    if by_number:
        first, last = sorted([int(by_number[1]), int(by_number[2] or by_number[1])])
        return Meaning(tuple(f"*layers.{block}" for block in range(first, last + 1)), f"block {word}")
    return _meanings().get(word) or _meanings().get(word.removesuffix(" weights"))


def pattern_of(word: str) -> str:
    """An everyday word stands for itself until `with_roles`. Any other means every module whose name ends in it."""
    meaning = meaning_of(word)
    if meaning:
        return meaning.plain_words
    word = word.split()[0]
    if "*" in word:
        return word
    return word.lower() if ":" in word else f"*{word.lower()}"


def is_the_rest(word: str) -> bool:
    """Whether the word means all the layers that no other clause names."""
    meaning = meaning_of(word)
    return meaning is not None and meaning.roles == _ALL_ROLES


def roles_of(pattern: str, words: LayerWords) -> list[str]:
    """Return the roles that a pattern's word means, without those that another of the request's words names."""
    own = meaning_of(words[pattern])
    assert own is not None
    named: set[str] = set()
    for word in words.values():
        other = meaning_of(word)
        if other and set(other.roles) < set(own.roles):
            named.update(other.roles)
    return [role for role in own.roles if role not in named]


def with_roles(keys: Mapping[str, Any], words: LayerWords) -> dict[str, Any]:
    """Return a recipe's keys with each everyday word replaced by the roles that it means."""

    def replaced(pattern: str) -> list[str]:
        if pattern in words:
            return roles_of(pattern, words)
        return [pattern]

    changed = dict(keys)
    for key in ("include_layers", "exclude_layers"):
        if key in keys:
            listed = []
            for pattern in keys[key]:
                listed += replaced(pattern)
            changed[key] = tuple(listed)
    if "layers" in keys:
        the_rest: dict[str, str] = {}
        layers: dict[str, str] = {}
        for pattern, scheme in keys["layers"].items():
            # The last pattern that matches a layer wins, so the rest goes first.
            place = layers
            if pattern in words and is_the_rest(words[pattern]):
                place = the_rest
            place.update(dict.fromkeys(replaced(pattern), scheme))
        changed["layers"] = the_rest | layers
    return changed


def specific_last(layers: Mapping[str, str], words: LayerWords) -> dict[str, str]:
    """Return a request's `layers` in the order that lets the more specific clause win.

    A module's name or a block's number says more than a role does.
    """

    def is_specific(pattern: str) -> bool:
        meaning = meaning_of(words.get(pattern, pattern))
        return meaning is None or not set(meaning.roles) <= set(_ALL_ROLES)

    return {pattern: layers[pattern] for pattern in sorted(layers, key=is_specific)}


def with_the_rest_first(own: Mapping[str, str], of_recipe: Mapping[str, str], words: LayerWords) -> dict[str, str]:
    """Return a request's `layers`, already as roles, with a recipe's between "the rest" and the other clauses."""
    the_rest = {}
    others = dict(own)
    for pattern, word in words.items():
        if is_the_rest(word):
            for role in others.keys() & roles_of(pattern, words):
                the_rest[role] = others.pop(role)
    ordered = {role: the_rest[role] for role in _ALL_ROLES if role in the_rest}
    for pattern, scheme in (*of_recipe.items(), *others.items()):
        ordered.pop(pattern, None)
        ordered[pattern] = scheme
    return ordered


def leaves_the_rest(keys: Mapping[str, Any], words: LayerWords) -> bool:
    """Whether a clause says that all layers which no other clause names stay as they are."""
    return any(is_the_rest(words.get(pattern, "")) for pattern in keys.get("exclude_layers", ()))


def for_named_layers(keys: Mapping[str, Any], words: LayerWords) -> dict[str, Any]:
    """Takes keys that have `layers` and no scheme, and returns those that quantize just the layers that they name."""
    keys = dict(keys, layers=dict(keys.get("layers", {})))
    for pattern, word in words.items():
        if is_the_rest(word) and pattern in keys["layers"] and "scheme" not in keys:
            keys["scheme"] = keys["layers"].pop(pattern)
        elif is_the_rest(word) and pattern in keys.get("exclude_layers", ()):
            # The rest stays as it is anyway, and an exclusion would beat a clause that names a module in it.
            keys["exclude_layers"] = [other for other in keys["exclude_layers"] if other != pattern]
    keys["layers"] = specific_last(keys["layers"], words)
    keys = with_roles(keys, words)
    if "scheme" in keys or not keys["layers"]:
        return keys
    led = led_by_first_scheme(keys["layers"])
    led["include_layers"] += tuple(keys.get("include_layers", ()))
    return keys | led


def led_by_first_scheme(layers: Mapping[str, str]) -> dict[str, Any]:
    """Return the recipe keys that give these patterns their schemes, and leave all other layers as they are."""
    scheme = next(iter(layers.values()))
    included = []
    others: dict[str, str] = {}
    for pattern, own_scheme in layers.items():
        if own_scheme == scheme and not others:
            included.append(pattern)
        else:
            others[pattern] = own_scheme
    return {"scheme": scheme, "include_layers": tuple(included), "layers": others}


@cache
def _meanings() -> dict[str, Meaning]:
    table = read_conf("words")
    meanings = dict.fromkeys(table["the_rest"], Meaning(_ALL_ROLES, "everything else"))
    for entry in table["layers"]:
        meanings.update(dict.fromkeys(entry["words"], Meaning(tuple(entry["roles"]), entry["words"][0])))
    return meanings
