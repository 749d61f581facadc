"""Puts a clause into plainer words, says how an ambiguous one was taken, and advises on one that is not understood."""

import re

from hyperquant.config import catalog, layer_words, recipes
from hyperquant.config.clause_rules import export_names, read_plain, scheme_names
from hyperquant.core.conf import names_in, read_conf
from hyperquant.core.errors import did_you_mean
from hyperquant.core.spelling import misspelt

_EXAMPLES = (
    "Clauses look like: fp8; mlp in mxfp4; fp8 kv cache; exclude lm_head; gptq; "
    "calibrate on wikitext; 64 samples; seq_len 512; max gap 2%."
)
_KEYWORDS = ("exclude", "except", "calibrate", "calibration", "samples", "seq_len", "cache", "quantize", "unquantized")
_OPENING = re.compile(
    r"^(?:(?:i want|i need|i would like|i.d like|can you|give me|let.s|also|make|convert|compress|quantise|run|do|go"
    r"|my model|this model|it|to)\s+)+",
    re.I,
)
_CLOSING = re.compile(r"\s+(?:format|precision|version|quantisation|everywhere|too)$", re.I)

_AS_THE_COMPUTATION = re.compile(r"fp8 attention|attention scheme:? fp8", re.I)
_AS_THE_WEIGHTS = re.compile(
    r"(?:keep )?attention(?: ?[=:] ?| in | to | at | )fp8|fp8 (?:for|on|in|to) attention", re.I
)
_WEIGHTS_ALONE = re.compile(r"(\w+) (?:for )?weights|weights (?:in|to) (\w+)", re.I)
_ONLY = re.compile(r"(?:only|just) | only$", re.I)
# Each is a way of saying "SCHEME weight only".
_ONLY_THE_WEIGHTS = (
    r"(?:(?:only|just) weights?|weights?[ -]only)(?:(?: ?[=:] ?| in | to | at | )(?P<scheme>.+))?",
    r"weights? (?:in|to|at) (?P<scheme>.+) only",
    r"(?P<scheme>.+?) (?:(?:only|just) (?:(?:for|on) )?|(?:for|on) (?:only|just) )weights?",
    r"(?P<scheme>.+?) (?:(?:for|on) )?weights?[ -]only",
    r"(?:only|just) (?P<scheme>\w+\d\w*) weights",
)


def reworded(words: str) -> tuple[str, list[str]]:
    """Return the words without courtesies and with each scheme by its own name, and a note for each loose name."""
    words = _OPENING.sub("", words)
    if not words.lower().endswith("full precision"):
        words = _CLOSING.sub("", words)
    words = re.sub(r"^fp8 attn$", "fp8 attention", words, flags=re.I)
    words = re.sub(r"\bweights([ -]only)\b", r"weight\1", _with_weight_only_last(words), flags=re.I)
    table = read_conf("words")
    for scheme, names in table["schemes"].items():
        words = _any_of(names).sub(scheme, words)
    for scheme in sorted(scheme_names(), key=len, reverse=True):
        if "_" in scheme:
            words = _any_of([scheme.replace("_", " ")]).sub(scheme, words)

    notes = []
    for scheme, entry in table["loose_schemes"].items():
        loose = _any_of(entry["names"])
        found = loose.search(words)
        if found:
            notes.append(f"'{found[0]}' was taken to mean {scheme}: {entry['note']}")
            words = loose.sub(scheme, words)

    bare = words.removesuffix(" weight only")
    named = (read_plain(bare) or {}).get("scheme")
    if named and not _quantizes_activations(named):
        words = bare
    return words, notes


def other_readings(words: str) -> list[str]:
    """If the words of a clause could mean something else, return what they were taken to mean and how to say that."""
    if _AS_THE_COMPUTATION.fullmatch(words):
        return [
            f"'{words}' was taken to mean that attention is computed in FP8, which needs `fp8 kv cache` too. "
            "To store the weights of the attention layers in FP8 instead, write `attention layers in fp8`."
        ]
    # With "only", the word can mean nothing but layers.
    bare = _ONLY.sub("", re.sub(r"\battn\b", "attention", words, flags=re.I))
    if _AS_THE_WEIGHTS.fullmatch(bare) or _AS_THE_COMPUTATION.fullmatch(bare):
        return [
            f"'{words}' was taken to mean that the weights of the attention layers are stored in FP8. "
            "To have attention itself computed in FP8 instead, write `fp8 attention computation, fp8 kv cache`."
        ]
    weights = _WEIGHTS_ALONE.fullmatch(words)
    if weights:
        name = (weights[1] or weights[2]).lower()
        if _quantizes_activations(name):
            return [
                f"'{words}' was taken to mean the scheme {name}, which quantizes activations too. "
                "For weights alone, write uint4_wo_32 or mxfp4_weight_only."
            ]
    return []


def advice_on(words: str) -> str:
    """Return what to do about a clause that is not understood."""
    advice = known_advice(words)
    if advice:
        return advice
    if layer_words.meaning_of(words):
        return f"Say what to do with those layers, as in `{words} in fp8` or `exclude {words}`."
    known = [*catalog.schemes(), *catalog.algorithms(), *layer_words.single_words(), *_KEYWORDS]
    for word in words.lower().split():
        close = misspelt(word, known)
        if close and word not in known:
            return f"{did_you_mean(close)} {_EXAMPLES}"
    return _EXAMPLES


def known_advice(words: str) -> str | None:
    """If the words speak of something known that is no layer, such as a GPU or the KV cache, return how to say that."""
    for word in words.lower().split():
        elsewhere = _said_elsewhere(word)
        if elsewhere:
            return elsewhere
    for pattern, advice in read_conf("words")["advice"].items():
        if re.search(pattern, _with_weight_only_last(words), re.I):
            return str(advice)
    for export in export_names():
        if _any_of([export.replace("-", " ")]).search(words.replace("_", " ")):
            return f"Give the format a clause of its own, as in `fp8, {export}`."
    return None


def _with_weight_only_last(words: str) -> str:
    """Return "only weights in int8" and its like as "int8 weight only", and other words as they are."""
    for pattern in _ONLY_THE_WEIGHTS:
        match = re.fullmatch(pattern, words, re.I)
        if match:
            return f"{match['scheme'] or ''} weight only".strip()
    return words


def _quantizes_activations(scheme: str) -> bool:
    return scheme in catalog.schemes() and catalog.schemes()[scheme].activations is not None


def _said_elsewhere(word: str) -> str | None:
    """If the word names a GPU, an engine or a recipe, return how to say so outside the sentence."""
    if word in names_in("gpu"):
        return f"Name the GPU outside the words, with gpu={word}."
    if word in names_in("engines"):
        return f"Name the engine outside the words, with engine={word}."
    if "_" in word and word in recipes.available() and word not in catalog.schemes():
        return f"{word} is a recipe, so write recipe={word}."
    return None


def _any_of(names: list[str]) -> re.Pattern[str]:
    """The longest name is tried first, since a shorter one may be its start."""
    alternatives = "|".join(sorted(names, key=len, reverse=True)).replace(" ", "[ -]")
    return re.compile(rf"(?<!\S)(?:{alternatives})(?!\S)", re.I)
