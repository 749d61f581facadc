"""Reads a request in words by fixed rules. A clause that no rule covers in full is an error."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from hyperquant.config import catalog
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, nearest

MAX_CHARACTERS = 2000
_BETWEEN_CLAUSES = re.compile(r"\s*(?:[;\n]|,(?!\d{3}\b)|\.(?=\s|$)|\s\+\s|\b(?:and|with|then|plus)(?=\s))\s*", re.I)
_NEGATION = re.compile(
    r"(?<![\w.*/-])(no|not|never|without|except|but|unless|don.?t|disabled?|off|none)(?![\w.*/-])", re.I
)
_FILLER = re.compile(r"(?<!\S)(please|use|using|apply|the|an?|quantized?|quantization|as)(?!\S)", re.I)
_EXAMPLES = (
    "Clauses look like: fp8; mlp in mxfp4; fp8 kv cache; fp8 attention; exclude lm_head; gptq; "
    "calibrate on wikitext; 64 samples; seq_len 512; max gap 2%."
)

# The parts that rules are built from.
_TO = r"(?: ?[=:] ?| (?:in |to |is |of )?)"
_LAYER = r"(?:all )?(?P<layer>[\w.*?\[\]-]+)(?: (?:layers?|modules?|projections?))?"
_KV_CACHE = r"(?:kv[ _-]?cache|kv)(?: scheme)?"
_WHOLE_MODEL = r"(?:global(?:ly)?(?: scheme)?|scheme|model|everything)"
_SCALE = r"(?P<scale>\d*\.?\d+(?:e-?\d+)?)"
_COUNT = r"\d{1,3}(?:,\d{3})+|\d{1,7}"
_SOURCE = r"(?P<source>[^\s'\"]+|'[^']+'|\"[^\"]+\")"
_GAP = r"(?:relative )?(?:accuracy |eval(?:uation)? )?(?:max_)?(?:gap|drop|loss)"
_AT_MOST = r"(?:(?:accept|allow|tolerate) )?(?:(?:up to|at most|max(?:imum)?|within) )?"
_SHARE = r"(?P<share>0?\.\d+|\d+(?:\.\d+)?(?= ?[%p]))(?P<percent> ?(?:%|percent))?"

# What a clause sets, by dotted recipe key.
Found = dict[str, Any]
# A pattern for a whole clause, and the function that reads its match.
Rule = tuple[str, Callable[[re.Match[str]], Found]]


def read_sentence(text: str) -> tuple[dict[str, Any], list[Problem]]:
    """Return the recipe keys that the text sets, and a problem for each clause that is not understood."""
    if len(text) > MAX_CHARACTERS:
        return {}, [Problem("quantize", f"It is over {MAX_CHARACTERS} characters long.", "Write a recipe file.")]
    recipe: dict[str, Any] = {}
    problems = []
    rules = _rules()
    follows_exclusion = False
    for clause in _BETWEEN_CLAUSES.split(text.strip()):
        if not clause:
            continue
        words = " ".join(_FILLER.sub(" ", clause).split())
        if _NEGATION.search(words):
            fix = "Say only what you want: what you leave out is off, and `exclude X` keeps X unquantized."
            problems.append(Problem("quantize", f"'{clause}' is a negation, which is not understood.", fix))
            continue

        found = _read_clause(rules, words)
        # "exclude a, b and c" arrives as three clauses.
        if found is None and follows_exclusion and _is_surely_a_layer(words):
            found = _read_clause(rules, f"exclude {words}")
        follows_exclusion = found is not None and "exclude_layers" in found
        if found is None:
            problems.append(Problem("quantize", f"'{clause}' is not understood.", _hint(words)))
            continue
        for key, value in found.items():
            if not _put(recipe, key, value):
                problems.append(Problem("quantize", f"'{clause}' contradicts an earlier clause.", "Keep one of them."))

    # Algorithms work in one order only, whatever the order of the clauses.
    if "algorithm" in recipe:
        recipe["algorithm"].sort(key=_place_in_order)
    return recipe, problems


def default_texts() -> dict[str, Any]:
    """Return the recipe keys that a request in words starts from, if it extends no recipe."""
    return {"calibration": {"dataset": "general"}, "evaluation": {"text": "general"}}


def _read_clause(rules: list[Rule], words: str) -> Found | None:
    for pattern, read in rules:
        match = re.fullmatch(pattern, words, re.I)
        if match:
            return read(match)
    return None


def _rules() -> list[Rule]:
    """Return every rule. The first that matches a clause wins."""
    table = read_conf("schemes")
    scheme = _one_of("scheme", [*table["schemes"], *table["aliases"]])
    algorithm = _one_of("algorithm", [*catalog.algorithms(), *catalog.algorithm_aliases()])
    named_dataset = _one_of("source", ["general", "self", *catalog.datasets()])
    samples = f"(?P<samples>{_COUNT})"
    counted_samples = rf"(?:calibrated? (?:on )?)?{samples} (?:calibration )?samples"
    return [
        (rf"(?:{_WHOLE_MODEL}{_TO}|to |in )?{scheme}(?: {_WHOLE_MODEL})?", _read_scheme),
        *_format_rules(),
        (rf"fp8 (?:for )?{_KV_CACHE}|{_KV_CACHE}{_TO}fp8", lambda _: {"kv_cache": "fp8"}),
        (r"fp8 attention|attention scheme:? fp8", lambda _: {"attention": "fp8"}),
        (rf"min(?:imum)?[ _]kv[ _]scale{_TO}{_SCALE}", _read_min_kv_scale),
        (rf"(?:algorithm{_TO})?{algorithm}(?: algorithm)?", _read_algorithm),
        (rf"(?:exclude|excluding|skip|ignore)(?: layers)?:? {_LAYER}", _read_exclusion),
        (rf"(?:keep|leave) {_LAYER} (?:unquantized|in bf16)", _read_exclusion),
        (counted_samples, _read_calibration),
        (rf"(?:calibration )?samples{_TO}{samples}", _read_calibration),
        (rf"(?:seq[ _]len|sequence length){_TO}(?P<seq_len>{_COUNT})", _read_calibration),
        (rf"batch[ _]size{_TO}(?P<batch_size>{_COUNT})", _read_calibration),
        (rf"seed{_TO}(?P<seed>{_COUNT})", _read_calibration),
        (rf"{counted_samples} (?:of|from) {_SOURCE}", _read_calibration),
        (rf"(?:calibrat(?:ed?|ion) on |(?:calibration )?data ?set{_TO}){_SOURCE}", _read_calibration),
        (rf"{named_dataset} calibration", _read_calibration),
        (rf"{_AT_MOST}{_SHARE} {_GAP}", _read_max_gap),
        (rf"{_AT_MOST}{_GAP}(?: ?<= ?| under | at most |{_TO}){_SHARE}", _read_max_gap),
        (rf"{_LAYER}(?: ?[=:] ?| in | to ){scheme}", _read_layer_scheme),
        (rf"{scheme} (?:for|on) {_LAYER}", _read_layer_scheme),
    ]


def _format_rules() -> list[Rule]:
    """Return a rule for each format that the name of a scheme can ask for, as Q4_K_M asks for GGUF."""
    rules: list[Rule] = []
    for entry in catalog.formats().values():
        names = []
        for name in entry.schemes:
            if any(fnmatchcase(name, pattern) for pattern in entry.in_words):
                names.append(name)
        if names:
            pattern = rf"(?:to |in )?(?:{entry.export} )?{_one_of('scheme', names)}(?: {entry.export})?"
            rules.append((pattern, partial(_read_format_scheme, entry)))
    return rules


def _read_format_scheme(entry: catalog.FormatEntry, match: re.Match[str]) -> Found:
    spellings = {name.lower(): name for name in entry.schemes}
    found = {"scheme": spellings[match["scheme"].lower()]}
    if entry.export != catalog.default_format().export:
        found["export.format"] = entry.export
    return found


def _one_of(group: str, words: list[str]) -> str:
    """Return a pattern that captures any of the words under the name `group`."""
    return f"(?P<{group}>{'|'.join(words)})"


def _read_scheme(match: re.Match[str]) -> Found:
    name = match["scheme"].lower()
    return {"scheme": read_conf("schemes")["aliases"].get(name, name)}


def _read_layer_scheme(match: re.Match[str]) -> Found:
    return {"layers": {_layer_pattern(match["layer"]): match["scheme"].lower()}}


def _read_exclusion(match: re.Match[str]) -> Found:
    return {"exclude_layers": [_layer_pattern(match["layer"])]}


def _read_algorithm(match: re.Match[str]) -> Found:
    return {"algorithm": [match["algorithm"].lower()]}


def _read_min_kv_scale(match: re.Match[str]) -> Found:
    return {"min_kv_scale": float(match["scale"])}


def _read_calibration(match: re.Match[str]) -> Found:
    """Each group is either the text's source, or a count that is named for its key."""
    found: Found = {}
    for group, text in match.groupdict().items():
        if group == "source":
            found["calibration.dataset"] = text.strip("'\"")
        else:
            found[f"calibration.{group}"] = int(text.replace(",", ""))
    return found


def _read_max_gap(match: re.Match[str]) -> Found:
    share = float(match["share"])
    if match["percent"]:
        share /= 100
    return {"evaluation.max_gap": share}


def _layer_words() -> dict[str, str]:
    """Return the module name that each everyday word for a layer stands for."""
    return dict(read_conf("families/_words"))


def _is_surely_a_layer(word: str) -> bool:
    if re.search(r"[_.*]", word):
        return True
    layer_words = _layer_words()
    return word.lower() in layer_words or word.lower() in layer_words.values()


def _layer_pattern(word: str) -> str:
    """A bare name means every module that has it as its last word."""
    if "*" in word:
        return word
    name = word.lower()
    return f"*{_layer_words().get(name, name)}"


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


def _hint(words: str) -> str:
    known = [*catalog.schemes(), *catalog.algorithms(), "exclude", "kv_cache", "calibrate", "samples"]
    for word in words.split():
        if word.lower() in known:
            continue
        close = nearest(word, known, cutoff=0.66)
        if close:
            return f"Did you mean {close[0]}? {_EXAMPLES}"
    return _EXAMPLES
