"""Reads a request in words by fixed rules. A clause that no rule covers in full is an error."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyperquant.config import catalog, layer_words
from hyperquant.config.clause_rules import Found
from hyperquant.config.clauses import clauses_in, not_understood
from hyperquant.core.errors import Problem

MAX_CHARACTERS = 2000


@dataclass
class Reading:
    """What a request in words says."""

    keys: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What each ambiguous phrase was taken to mean, and how to ask for the other meaning."""
    layer_words: dict[str, str] = field(default_factory=dict)


def read_sentence(text: str) -> tuple[dict[str, Any], list[Problem]]:
    """Return the recipe keys that the text sets, and a problem for each clause that is not understood."""
    reading = reading_of(text)
    return reading.keys, reading.problems


def reading_of(text: str | None) -> Reading:
    """Return all that is understood of a request in words. No text says nothing."""
    reading = Reading()
    if not text:
        return reading
    if len(text) > MAX_CHARACTERS:
        fix = "Write a recipe file."
        return Reading(problems=[Problem("quantize", f"It is over {MAX_CHARACTERS} characters long.", fix)])

    for clause in clauses_in(text):
        if clause.found is None:
            reading.problems.append(not_understood(clause))
            continue
        reading.notes += clause.notes
        for key, value in _with_patterns(clause.found, reading.layer_words).items():
            if not _put(reading.keys, key, value):
                message = f"'{clause.typed}' contradicts an earlier clause."
                reading.problems.append(Problem("quantize", message, "Keep one of them."))

    if _has_two_schemes_for_the_rest(reading):
        message = "It gives the whole model a scheme, and also leaves the rest unquantized."
        reading.problems.append(Problem("quantize", message, "Keep one of them."))

    # Algorithms work in one order only, whatever the order of the clauses.
    if "algorithm" in reading.keys:
        reading.keys["algorithm"].sort(key=_place_in_order)
    return reading


def in_context(keys: dict[str, Any], text: str, base: Mapping[str, Any], overrides: Collection[str]) -> dict[str, Any]:
    """Return the `keys` that `text` sets, with roles in place of its everyday words for layers.

    `base` is the recipe that the text extends, and `overrides` the keys on the command line. If none of the three has
    a scheme for the whole model, just the layers that the text gives a scheme are quantized.
    """
    reading = reading_of(text)
    words = reading.layer_words
    has_goal = base.get("goal") is not None
    has_scheme = "scheme" in keys or base.get("scheme") or has_goal
    is_overridden = any(key.startswith(("recipe.scheme", "recipe.goal")) for key in overrides)
    if "layers" in keys and not has_scheme and not is_overridden:
        return layer_words.for_named_layers(keys, words)

    names_layers = "include_layers" in keys or ("layers" in keys and "scheme" not in keys)
    if names_layers and layer_words.leaves_the_rest(keys, words):
        return _just_the_named_layers(keys, words, has_goal or is_overridden, base)

    if "layers" not in keys:
        return layer_words.with_roles(keys, words)
    keys = layer_words.with_roles(dict(keys, layers=layer_words.specific_last(keys["layers"], words)), words)
    of_recipe = base.get("layers") or {}
    if base.get("scheme") and any(map(layer_words.is_the_rest, words.values())):
        # The layers that the recipe includes by name are no part of the rest.
        of_recipe = dict.fromkeys(base.get("include_layers") or (), keys.get("scheme", base["scheme"])) | of_recipe
    return keys | {"layers": layer_words.with_the_rest_first(keys["layers"], of_recipe, words)}


def _just_the_named_layers(
    keys: dict[str, Any], words: layer_words.LayerWords, is_scheme_fixed: bool, base: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keys for "X in mxfp4, the rest in bf16", where the rest would otherwise get a scheme."""
    if "include_layers" in keys and "scheme" not in keys:
        # "only X" takes the scheme from elsewhere, and leaves out the rest by itself.
        named = layer_words.for_named_layers(keys | {"scheme": None}, words)
        del named["scheme"]
        return named
    named = layer_words.for_named_layers(keys, words)
    if is_scheme_fixed or base.get("layers"):
        # Either would beat the scheme that the first clause gave.
        named["layers"] = dict.fromkeys(named.get("include_layers", ()), named["scheme"]) | named["layers"]
    if is_scheme_fixed:
        del named["scheme"]
    return named


def _has_two_schemes_for_the_rest(reading: Reading) -> bool:
    is_for_all = "scheme" in reading.keys and "include_layers" not in reading.keys
    return is_for_all and layer_words.leaves_the_rest(reading.keys, reading.layer_words)


def _with_patterns(found: Found, everyday_words: dict[str, str]) -> Found:
    """Return `found` with a pattern for each word for layers, and add those that have a meaning to `everyday_words`."""

    def pattern_for(word: str) -> str:
        pattern = layer_words.pattern_of(word)
        if layer_words.meaning_of(word):
            everyday_words[pattern] = word.lower()
        return pattern

    found = dict(found)
    for key in ("include_layers", "exclude_layers"):
        if key in found:
            found[key] = [pattern_for(word) for word in found[key]]
    if "layers" in found:
        found["layers"] = {pattern_for(word): scheme for word, scheme in found["layers"].items()}
    return found


def _place_in_order(algorithm: str) -> int:
    return catalog.algorithms().index(catalog.algorithm_aliases().get(algorithm, algorithm))


def _put(recipe: dict[str, Any], dotted_key: str, value: Any) -> bool:
    """Add a value to the recipe, and return False if its key has another already. Lists and mappings grow."""
    section, _, key = dotted_key.rpartition(".")
    place = recipe
    if section:
        place = recipe.setdefault(section, {})
    if isinstance(value, list):
        place[key] = place.get(key, []) + value
        return True
    if isinstance(value, dict):
        mapping = place.setdefault(key, {})
        return all(_set_once(mapping, name, item) for name, item in value.items())
    return _set_once(place, key, value)


def _set_once(mapping: dict[str, Any], key: str, value: Any) -> bool:
    if key in mapping:
        return bool(mapping[key] == value)
    mapping[key] = value
    return True
