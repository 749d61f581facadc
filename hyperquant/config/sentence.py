"""Reads a request in words by fixed rules. A clause that no rule covers in full is an error."""

import re
from collections.abc import Callable
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.words import ALGORITHM_ALIASES, ALGORITHMS
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, nearest

MAX_CHARACTERS = 2000
_BETWEEN_CLAUSES = re.compile(r"\s*(?:[;\n]|,(?!\d{3}\b)|\.(?=\s|$)|\s\+\s|\b(?:and|with|then|plus)(?=\s))\s*", re.I)
_NEGATION = re.compile(
    r"(?<![\w.*/-])(no|not|never|without|except|but|unless|don.?t|disabled?|off|none)(?![\w.*/-])", re.I
)
_FILLER = re.compile(r"(?<!\S)(please|use|using|apply|the|an?|quantized?|quantization|as)(?!\S)", re.I)
_LAYER_WORDS = {"attention": "self_attn", "head": "lm_head", "routers": "router", "mlps": "mlp", "moe": "experts"}
_EXAMPLES = (
    "Clauses look like: fp8; mlp in mxfp4; fp8 kv cache; fp8 attention; exclude lm_head; gptq; "
    "calibrate on wikitext; 64 samples; seq_len 512; max gap 2%."
)

Found = dict[str, Any]


def read_sentence(text: str) -> tuple[dict[str, Any], list[Problem]]:
    """The recipe keys that the text sets, and a problem for each clause that is not understood."""
    if len(text) > MAX_CHARACTERS:
        return {}, [Problem("quantize", f"It is over {MAX_CHARACTERS} characters long.", "Write a recipe file.")]
    recipe: dict[str, Any] = {}
    problems = []
    rules, excluding = _rules(), False
    for clause in filter(None, _BETWEEN_CLAUSES.split(text.strip())):
        words = " ".join(_FILLER.sub(" ", clause).split())
        if _NEGATION.search(words):
            fix = "Say only what you want: what you leave out is off, and `exclude X` keeps X unquantized."
            problems.append(Problem("quantize", f"'{clause}' is a negation, which is not understood.", fix))
            continue
        found = _match(rules, words)
        # "exclude a, b and c" arrives as three clauses.
        if found is None and excluding and _is_surely_a_layer(words):
            found = _match(rules, f"exclude {words}")
        excluding = found is not None and "exclude_layers" in found
        if found is None:
            problems.append(Problem("quantize", f"'{clause}' is not understood.", _hint(words)))
        for key, value in (found or {}).items():
            if not _put(recipe, key, value):
                problems.append(Problem("quantize", f"'{clause}' contradicts an earlier clause.", "Keep one of them."))
    # Algorithms work in one order only, whatever the order of the clauses.
    if "algorithm" in recipe:
        recipe["algorithm"].sort(key=lambda name: ALGORITHMS.index(ALGORITHM_ALIASES.get(name, name)))
    return recipe, problems


def _rules() -> list[tuple[str, Callable[[re.Match[str]], Found]]]:
    table = read_conf("schemes")
    scheme = f"(?P<scheme>{'|'.join([*table['schemes'], *table['aliases']])})"
    gguf_type = "|".join(name for name in catalog.schemes_of("gguf") if "Q" in name)
    layer = r"(?:all )?(?P<layer>[\w.*?\[\]-]+)(?: (?:layers?|modules?|projections?))?"
    to = r"(?: ?[=:] ?| (?:in |to |is |of )?)"
    cache, whole = r"(?:kv[ _-]?cache|kv)(?: scheme)?", r"(?:global(?:ly)?(?: scheme)?|scheme|model|everything)"
    count = r"(?P<count>\d{1,3}(?:,\d{3})+|\d{1,7})"
    source = r"(?P<source>[^\s'\"]+|'[^']+'|\"[^\"]+\")"
    gap = r"(?:relative )?(?:accuracy |eval(?:uation)? )?(?:max_)?(?:gap|drop|loss)"
    limit = r"(?:(?:accept|allow|tolerate) )?(?:(?:up to|at most|max(?:imum)?|within) )?"
    share = r"(?P<share>0?\.\d+|\d+(?:\.\d+)?(?= ?[%p]))(?P<percent> ?(?:%|percent))?"

    def number(key: str) -> Callable[[re.Match[str]], Found]:
        return lambda m: {f"calibration.{key}": int(m["count"].replace(",", ""))}

    def dataset(m: re.Match[str]) -> Found:
        return {"calibration.dataset": m["source"].strip("'\"")}

    def override(m: re.Match[str]) -> Found:
        return {"layers": {_pattern(m["layer"]): m["scheme"].lower()}}

    def max_gap(m: re.Match[str]) -> Found:
        return {"evaluation.max_gap": float(m["share"]) / (100 if m["percent"] else 1)}

    return [
        (
            rf"(?:{whole}{to}|to |in )?{scheme}(?: {whole})?",
            lambda m: {"scheme": table["aliases"].get(m["scheme"].lower(), m["scheme"].lower())},
        ),
        (r"(?:to |in )?nf4", lambda _: {"scheme": "nf4"}),
        (
            rf"(?:to |in )?(?:gguf )?(?P<type>{gguf_type})(?: gguf)?",
            lambda m: {"scheme": m["type"].upper(), "export.format": "gguf"},
        ),
        (rf"fp8 (?:for )?{cache}|{cache}{to}fp8", lambda _: {"kv_cache": "fp8"}),
        (r"fp8 attention|attention scheme:? fp8", lambda _: {"attention": "fp8"}),
        (rf"min(?:imum)?[ _]kv[ _]scale{to}(?P<x>\d*\.?\d+(?:e-?\d+)?)", lambda m: {"min_kv_scale": float(m["x"])}),
        (
            rf"(?:algorithm{to})?(?P<name>{'|'.join([*ALGORITHMS, *ALGORITHM_ALIASES])})(?: algorithm)?",
            lambda m: {"algorithm": [m["name"].lower()]},
        ),
        (
            rf"(?:exclude|excluding|skip|ignore)(?: layers)?:? {layer}",
            lambda m: {"exclude_layers": [_pattern(m["layer"])]},
        ),
        (rf"(?:keep|leave) {layer} (?:unquantized|in bf16)", lambda m: {"exclude_layers": [_pattern(m["layer"])]}),
        (rf"(?:calibrated? (?:on )?)?{count} (?:calibration )?samples", number("samples")),
        (rf"(?:calibration )?samples{to}{count}", number("samples")),
        (rf"(?:seq[ _]len|sequence length){to}{count}", number("seq_len")),
        (rf"batch[ _]size{to}{count}", number("batch_size")),
        (rf"seed{to}{count}", number("seed")),
        (
            rf"(?:calibrated? (?:on )?)?{count} (?:calibration )?samples (?:of|from) {source}",
            lambda m: number("samples")(m) | dataset(m),
        ),
        (rf"(?:calibrat(?:ed?|ion) on |(?:calibration )?data ?set{to}){source}", dataset),
        (rf"(?P<source>self|{'|'.join(catalog.datasets())}) calibration", dataset),
        (rf"{limit}{share} {gap}", max_gap),
        (rf"{limit}{gap}(?: ?<= ?| under | at most |{to}){share}", max_gap),
        (rf"{layer}(?: ?[=:] ?| in | to ){scheme}", override),
        (rf"{scheme} (?:for|on) {layer}", override),
    ]


def _match(rules: list[tuple[str, Callable[[re.Match[str]], Found]]], words: str) -> Found | None:
    return next((read(match) for rule, read in rules if (match := re.fullmatch(rule, words, re.I))), None)


def _is_surely_a_layer(word: str) -> bool:
    return bool(re.search(r"[_.*]", word)) or word.lower() in {*_LAYER_WORDS, *_LAYER_WORDS.values()}


def _pattern(word: str) -> str:
    """A bare name means every module that has it as its last word."""
    if "*" in word:
        return word
    return f"*{_LAYER_WORDS.get(word.lower(), word.lower())}"


def _put(recipe: dict[str, Any], key: str, value: Any) -> bool:
    """False if the key has another value already."""
    section, _, key = key.rpartition(".")
    place = recipe.setdefault(section, {}) if section else recipe
    if isinstance(value, list):
        place[key] = place.get(key, []) + value
        return True
    if isinstance(value, dict):
        return all(place.setdefault(key, {}).setdefault(name, item) == item for name, item in value.items())
    return bool(place.setdefault(key, value) == value)


def _hint(words: str) -> str:
    known = [*catalog.schemes(), *ALGORITHMS, "exclude", "kv_cache", "calibrate", "samples"]
    close = [near for word in words.split() if word.lower() not in known for near in nearest(word, known, cutoff=0.66)]
    return f"Did you mean {close[0]}? {_EXAMPLES}" if close else _EXAMPLES
