"""Reads a request in words by fixed rules, each clause with the help of its neighbours.

A clause that no rule covers in full is an error.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from hyperquant.config import catalog, layer_words
from hyperquant.config.clause_rules import Found, read_loose, read_plain, sure_layer
from hyperquant.config.rewording import advice_on, other_readings, reworded
from hyperquant.core.errors import Problem

MAX_CHARACTERS = 2000
_BETWEEN_CLAUSES = re.compile(r"\s*([;\n]|,(?!\d{3}\b)|\.(?=\s|$)|\s\+\s|\b(?:and|with|then|plus)(?=\s))\s*", re.I)
_NEGATION = re.compile(
    r"(?<![\w.*/-])(no|not|never|without|except|but|unless|don.?t|disabled?|off|none)(?![\w.*/-])", re.I
)
_FILLER = re.compile(r"(?<!\S)(please|use|using|apply|the|an?|quantized?|quantization|as)(?!\S)", re.I)
# These phrases would be split in the wrong place, so they are first put in other words.
_REPHRASED = {
    r"\b(?:both )?weights and activations\b": "model",
    r"\b(calibrated?|calibration) with\b": r"\1 on",
    r"\b(everything|all|all layers) but\b": r"\1 except",
    r"(?<!for )(?<!on )(?<!to )\b(?:everything|all|all layers) (except [^;]+?) (?:in|to) ([\w-]+)": r"\2 \1",
}
# Each of these starts a second clause within one. The first kind leaves layers out.
_EXCEPT = r"except(?: for)?|but not|other than|apart from|excluding|skipping|(?:do not|don.?t|never) quanti[sz]e"
_TURN = re.compile(rf"(?:^|\s+)(?:(?P<exception>{_EXCEPT})|but|keeping|leaving)\s+", re.I)
_START_OF_A_LIST = re.compile(r"^(?:keep|leave|(?P<only>only|just)) ", re.I)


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


@dataclass
class Clause:
    """One clause: as it was typed, without its filler words, and as it was understood."""

    typed: str
    words: str
    joint: str
    """The word or mark between the clause before and this one."""
    found: Found | None = None
    notes: list[str] = field(default_factory=list)


def clauses_in(text: str) -> list[Clause]:
    """Return the text's clauses, each with what it sets. That is None for one that is not understood."""
    for phrase, replacement in _REPHRASED.items():
        text = re.sub(phrase, replacement, text, flags=re.I)
    pieces = ["", *_BETWEEN_CLAUSES.split(text.strip())]
    clauses: list[Clause] = []
    for joint, typed in zip(pieces[::2], pieces[1::2], strict=True):
        if not typed:
            continue
        clause = Clause(typed, _without_filler(typed), joint.lower())
        if not _NEGATION.search(clause.words):
            clause.found = read_plain(clause.words)
        if clause.found is not None:
            clause.notes = other_readings(clause.words)
            clauses.append(clause)
        elif _TURN.search(typed):
            clauses += _split_at_turns(clause)
        else:
            clauses.append(_loosely_read(clause))
    _complete_lists(clauses)
    for clause, following in pairwise(clauses):
        _note_short_exception(clause, following)
    return clauses


def not_understood(clause: Clause) -> Problem:
    """Return the problem with a clause that sets nothing."""
    if _NEGATION.search(clause.words):
        fix = "Say only what you want: what you leave out is off, and `exclude X` keeps X unquantized."
        return Problem("quantize", f"'{clause.typed}' is a negation, which is not understood.", fix)
    return Problem("quantize", f"'{clause.typed}' is not understood.", advice_on(clause.words))


def _split_at_turns(whole: Clause) -> list[Clause]:
    """Read "fp8 except attention" as "fp8, exclude attention", and "fp8 but mlp in int8" as "fp8, mlp in int8"."""
    first, *pieces = _TURN.split(whole.typed)
    clauses = []
    if first:
        clauses.append(_loosely_read(Clause(whole.typed, _without_filler(first), whole.joint)))
    for exception, typed in zip(pieces[::2], pieces[1::2], strict=True):
        clause = _loosely_read(Clause(whole.typed, _without_filler(typed), "but"))
        if exception and not _says_what_instead(clause, exception):
            clause = _loosely_read(Clause(whole.typed, f"exclude {clause.words}", "but"))
            if clauses and _names_some_layers(clauses[-1]):
                clause.notes.append(
                    f"'{exception} {typed}' was taken to mean that those layers are not quantized at all. "
                    f"To give them another scheme instead, write a clause such as `{typed} in ptpc_fp8`."
                )
        clauses.append(clause)
    return clauses


def _note_short_exception(clause: Clause, following: Clause) -> None:
    """In "fp8 except a and b in int8", the writer may have meant a to be in int8 too."""
    is_exception = clause.joint == "but" and clause.words.startswith("exclude ") and clause.found is not None
    schemes = (following.found or {}).get("layers")
    if is_exception and schemes and following.joint == "and" and _starts_with_layers(following) and not clause.notes:
        name = clause.words.removeprefix("exclude ")
        clause.notes.append(
            f"'{clause.typed} and {following.typed}' was taken to mean that {name} is not quantized at all. "
            f"To give it that scheme too, write `{name} in {next(iter(schemes.values()))}` as a clause of its own."
        )


def _says_what_instead(clause: Clause, exception: str) -> bool:
    """As in "except attention in fp8". After "not", that would be the opposite of what is said."""
    found = clause.found or {}
    return exception.lower().startswith("except") and ("layers" in found or "exclude_layers" in found)


def _names_some_layers(clause: Clause) -> bool:
    found = clause.found or {}
    return any(not layer_words.is_the_rest(word) for word in found.get("layers", ()))


def _loosely_read(clause: Clause) -> Clause:
    if not _NEGATION.search(clause.words):
        words, notes = reworded(clause.words)
        clause.found = read_plain(words) or read_loose(words)
        clause.notes = notes + other_readings(words)
    return clause


def _without_filler(typed: str) -> str:
    return " ".join(_FILLER.sub(" ", typed).split())


def _complete_lists(clauses: list[Clause]) -> None:
    """A list, as in "exclude a, b and c" or "a, b and c in fp8", arrives as three clauses. Give each its share."""
    before = None
    for index, clause in enumerate(clauses):
        name = _listed_name(clause)
        if clause.joint == "but" or _START_OF_A_LIST.match(clause.words):
            before = None
        after = None
        if name:
            after = _end_of_the_list(clauses[index + 1 :])
        if name and before and (not after or "exclude_layers" in (before.found or {})):
            _join(clause, name, before, rival=after)
        elif name and after:
            _join(clause, name, after, rival=before)
        elif _ends_with_layers(clause):
            before = clause
        else:
            before = None


def _listed_name(clause: Clause) -> str | None:
    """Return the clause's word for layers, if it says nothing else. "only a" may start a list, or stand alone."""
    if clause.found is not None and list(clause.found) != ["include_layers"]:
        return None
    return sure_layer(_START_OF_A_LIST.sub("", clause.words))


def _end_of_the_list(later: list[Clause]) -> Clause | None:
    """Return the clause such as "and c in fp8" that follows any further names, if there is one."""
    for clause in later:
        if not _listed_name(clause):
            if clause.joint == "and" and _starts_with_layers(clause):
                return clause
            break
    return None


def _join(clause: Clause, name: str, owner: Clause, rival: Clause | None) -> None:
    """Have a name in a list say of its own layers what `owner` says of others."""
    clause.found = _for_other_layers(owner, name)
    start = _START_OF_A_LIST.match(clause.words)
    if start and start["only"] and "layers" in clause.found:
        clause.found = {"include_layers": [name], "scheme": clause.found["layers"][name]}
    if rival and _for_other_layers(rival, name) != clause.found:
        clause.notes.append(
            f"'{clause.typed}' was taken to go with '{owner.typed}', and not with '{rival.typed}'. "
            f"To choose, give it a clause of its own, such as `{name} in ptpc_fp8` or `exclude {name}`."
        )


def _layers_named(clause: Clause) -> list[str]:
    found = clause.found or {}
    return [*found.get("exclude_layers", ()), *found.get("include_layers", ()), *found.get("layers", ())]


def _starts_with_layers(clause: Clause) -> bool:
    return any(re.match(rf"(all )?{re.escape(word)}(?!\w)", clause.words, re.I) for word in _layers_named(clause))


def _ends_with_layers(clause: Clause) -> bool:
    """Whether more names may follow it. They may follow any exclusion, as in "keep a in bf16, b and c"."""
    if "exclude_layers" in (clause.found or {}):
        return True
    return bool(_layers_named(clause)) and not _starts_with_layers(clause)


def _for_other_layers(clause: Clause, name: str) -> Found:
    assert clause.found is not None
    if "layers" in clause.found:
        return {"layers": dict.fromkeys([name], *clause.found["layers"].values())}
    if "include_layers" in clause.found:
        return {"include_layers": [name]}
    return {"exclude_layers": [name]}
