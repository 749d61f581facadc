"""The rules that each read one whole clause of a request in words."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from hyperquant.config import catalog, layer_words
from hyperquant.core.conf import read_conf

# The parts that rules are built from.
_TO = r"(?: ?[=:] ?| (?:in |to |is |of )?)"
_NAME = r"[\w.*?\[\]-]+"
_LAYERS = r"(?: (?:layers?|modules?|projections?))?"
_IN = r"(?: ?[=:] ?| in | to )"
_16_BITS = r"(?:bf16|bfloat16|16[ -]?bits?|full precision)"
_UNQUANTIZED = rf"(?:unquantized|untouched|alone|is|(?:in |at )?{_16_BITS})"
_KV_CACHE = r"(?:kv[ _-]?cache|kv)(?: scheme)?"
_WHOLE_MODEL = r"(?:global(?:ly)?(?: scheme)?|scheme|model|everything)"
_SCALE = r"(?P<scale>\d*\.?\d+(?:e-?\d+)?)"
_COUNT = r"\d{1,3}(?:,\d{3})+|\d{1,7}"
_SOURCE = r"(?P<source>[^\s'\"]+|'[^']+'|\"[^\"]+\")"
_GAP = r"(?:relative )?(?:accuracy |eval(?:uation)? )?(?:max_)?(?:gap|drop|loss)"
_AT_MOST = r"(?:(?:accept|allow|tolerate) )?(?:(?:up to|at most|max(?:imum)?|within) )?"
_SHARE = r"(?P<share>0?\.\d+|\d+(?:\.\d+)?(?= ?[%p]))(?P<percent> ?(?:%|percent))?"

# What a clause sets, by dotted recipe key. Layers are still named by the clause's own words.
Found = dict[str, Any]
# A pattern for a whole clause, and the function that reads its match.
Rule = tuple[str, Callable[[re.Match[str]], Found]]


def read_plain(words: str) -> Found | None:
    """Return what a clause in one of the plain forms sets, or None if it has no such form."""
    return _first_match(_rules(), words)


def read_loose(words: str) -> Found | None:
    """The same for the looser forms, which are tried only on a clause that has no plain one."""
    return _first_match(_loose_rules(), words)


def sure_layer(words: str) -> str | None:
    """Return the word for layers in these words, if they name layers and could be nothing else."""
    names = (read_plain(f"exclude {words}") or {}).get("exclude_layers", ())
    for name in names:
        if layer_words.is_a_name(name) or layer_words.meaning_of(name):
            return str(name)
    return None


def scheme_names() -> list[str]:
    """Return the names of the schemes that the executor rounds to, and their aliases."""
    table = read_conf("schemes")
    return [*table["schemes"], *table["aliases"]]


def _first_match(rules: list[Rule], words: str) -> Found | None:
    for pattern, read in rules:
        match = re.fullmatch(pattern, words, re.I)
        if match:
            return read(match)
    return None


@cache
def _rules() -> list[Rule]:
    """Return the rules for the plain forms. The first that matches a clause wins."""
    scheme = _one_of("scheme", scheme_names())
    algorithm = _any_algorithm()
    layer = _any_layer(_NAME)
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
        (rf"(?:exclude|excluding|skip|ignore)(?: layers)?:? {layer}", _read_exclusion),
        (rf"(?:keep|leave) {layer} (?:unquantized|in bf16)", _read_exclusion),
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
        (rf"{layer}{_IN}{scheme}", _read_layer_scheme),
        (rf"{scheme} (?:for|on) {layer}", _read_layer_scheme),
    ]


@cache
def _loose_rules() -> list[Rule]:
    scheme = _one_of("scheme", scheme_names())
    of_any_format = scheme_names()
    for entry in catalog.formats().values():
        of_any_format += _names_in_words(entry)
    layers_scheme = _one_of("scheme", of_any_format)
    algorithm = _any_algorithm()
    layer = _any_layer(_NAME)
    # With no "in" or "for" beside it, an unknown word is more likely a mistake than a layer.
    module = rf"(?!{_KV_CACHE}|{'|'.join(of_any_format)})(?=\S*[_.*]){_NAME}"
    known_layer = _any_layer("|".join([*layer_words.single_words(), module]))
    only = "(?:only|just)"
    return [
        (rf"{scheme} weights", _read_scheme),
        *_export_rules(scheme),
        (rf"(?:keep |leave )?{_KV_CACHE}(?:{_TO}| stays? | remains? ){_UNQUANTIZED}", lambda _: {"kv_cache": None}),
        (rf"(?:{_16_BITS}|unquantized) (?:for )?{_KV_CACHE}", lambda _: {"kv_cache": None}),
        (r"fp8 attention (?:computation|compute|maths?|kernels?)", lambda _: {"attention": "fp8"}),
        (r"(?:computed? attention|attention computation)(?: in)? fp8", lambda _: {"attention": "fp8"}),
        (rf"{scheme} (?:via |by )?{algorithm}", _read_scheme_and_algorithm),
        (rf"{algorithm} (?:to |in )?{scheme}", _read_scheme_and_algorithm),
        (rf"{only} {layer}(?:{_IN}| ){scheme}", _read_only_these),
        (rf"{layer} only(?:{_IN}| ){scheme}", _read_only_these),
        (rf"{layer}{_IN}{scheme} only", _read_only_these),
        (rf"{scheme} (?:{only} (?:for|on)|(?:for|on) {only}) {layer}", _read_only_these),
        (rf"{scheme} (?:for |on )?(?!weight){known_layer} only", _read_only_these),
        (rf"{only} {known_layer}", _read_only_these),
        (rf"(?!weight){known_layer} only", _read_only_these),
        (rf"(?:keep |leave )?{layer} (?:stays? |remains? )?{_UNQUANTIZED}", _read_exclusion),
        (rf"(?:bf16|bfloat16|full precision) for {layer}", _read_exclusion),
        (rf"(?:keep |leave |put )?{layer}(?:{_IN}| at ){layers_scheme}", _read_layer_scheme),
        (rf"{layers_scheme} (?:for|on|in|to) {layer}", _read_layer_scheme),
        (rf"{layers_scheme} {known_layer}", _read_layer_scheme),
        (rf"{known_layer} {layers_scheme}", _read_layer_scheme),
        (rf"(?P<samples>{_COUNT}) (?:calibration )?samples of (?P<seq_len>{_COUNT}) tokens", _read_calibration),
        (rf"(?:calibrated?|calibration (?:data|text|file|set))(?: from |{_TO}){_SOURCE}", _read_calibration),
        (rf"{_SOURCE} for calibration", _read_calibration),
    ]


def _any_layer(name: str) -> str:
    """Return a pattern that captures a single word that matches `name` or, failing that, a phrase for layers."""
    return f"(?:all )?(?P<layer>{name}|{layer_words.phrases()}){_LAYERS}"


def _any_algorithm() -> str:
    return _one_of("algorithm", [*catalog.algorithms(), *catalog.algorithm_aliases()])


def _format_rules() -> list[Rule]:
    """Return a rule for each format that the name of a scheme can ask for, as Q4_K_M asks for GGUF."""
    rules: list[Rule] = []
    for entry in catalog.formats().values():
        names = _names_in_words(entry)
        if names:
            pattern = rf"(?:to |in )?(?:{entry.export} )?{_one_of('scheme', names)}(?: {entry.export})?"
            rules.append((pattern, partial(_read_format_scheme, entry)))
    return rules


def export_names() -> list[str]:
    """Return the exports that hold our schemes in another layout, and so must be asked for by name."""
    names = []
    for entry in catalog.formats().values():
        if entry.export != catalog.default_format().export and not entry.in_words:
            names.append(entry.export)
    return names


def _export_rules(scheme: str) -> list[Rule]:
    """Return the rules for "compressed-tensors", "fp8 in compressed-tensors" and "compressed-tensors fp8"."""
    rules: list[Rule] = []
    for export in export_names():
        name = rf"(?:(?:export|exported|save|saved|format:?) )?(?:in |to )?{export.replace('-', '[ _-]')}"
        for pattern in (name, f"{scheme} {name}", f"{name} (?:in )?{scheme}"):
            rules.append((pattern, partial(_read_export, export)))
    return rules


def _read_export(export: str, match: re.Match[str]) -> Found:
    found: Found = {"export.format": export}
    if "scheme" in match.groupdict():
        found |= _read_scheme(match)
    return found


def _names_in_words(entry: catalog.FormatEntry) -> list[str]:
    names = []
    for name in entry.schemes:
        if any(fnmatchcase(name, pattern) for pattern in entry.in_words):
            names.append(name)
    return names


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
    return {"layers": {match["layer"]: match["scheme"].lower()}}


def _read_exclusion(match: re.Match[str]) -> Found:
    return {"exclude_layers": [match["layer"]]}


def _read_only_these(match: re.Match[str]) -> Found:
    found: Found = {"include_layers": [match["layer"]]}
    if "scheme" in match.groupdict():
        found |= _read_scheme(match)
    return found


def _read_scheme_and_algorithm(match: re.Match[str]) -> Found:
    return _read_scheme(match) | _read_algorithm(match)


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
