"""Says what each clause of a request in words sets, and how an ambiguous one was taken.

A clause that no rule covers is an error, so nothing is dropped.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.grammar import Clause, advice_on, clauses_in, known_words
from hyperquant.config.layer_words import REST, LayerClauses, patterns_of, plain
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, did_you_mean
from hyperquant.core.spelling import misspelt

MAX_CHARACTERS = 2000
_EXAMPLES = (
    "Clauses look like: fp8; mlp in mxfp4; fp8 kv cache; exclude lm_head; gptq; "
    "calibrate on wikitext; 64 samples; seq_len 512; max gap 2%."
)
_SCHEMES = ("SCHEME", "fp8")
_LAYERS = ("LAYERS", "attention", "WORD", "NUMBER")


class Reading:
    """All that is understood of a request in words."""

    def __init__(self, text: str) -> None:
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        """What each ambiguous phrase was taken to mean, and how to ask for the other meaning."""
        self.layers = LayerClauses()
        self._values: dict[str, Any] = {}
        self._algorithms: list[str] = []
        if len(text) > MAX_CHARACTERS:
            self._refuse(f"It is over {MAX_CHARACTERS} characters long.", "Write a recipe file.")
            return

        clauses = list(clauses_in(text))
        for clause in clauses:
            self._read(clause)
            self.notes += _other_meanings(clause)
        for clause, following in pairwise(clauses):
            self.notes += _other_groupings(clause, following)
        if "scheme" in self._values and REST in self.layers.excluded and not self.layers.only:
            self._refuse(
                "It gives the whole model a scheme, and also leaves the rest unquantized.", "Keep one of them."
            )

    def recipe_keys(self, base: Mapping[str, Any], is_scheme_fixed: bool = False) -> dict[str, Any]:
        """Returns the keys to lay over the recipe `base`, whose scheme an override may have fixed."""
        keys = self.layers.recipe_keys(
            self._values.get("scheme"), base, is_scheme_fixed or base.get("goal") is not None
        )
        if self._algorithms:
            # Algorithms work in one order only, whatever the order of the clauses.
            keys["algorithm"] = sorted(self._algorithms, key=catalog.algorithms().index)
        for dotted_key, value in self._values.items():
            section, _, key = dotted_key.rpartition(".")
            place = keys.setdefault(section, {}) if section else keys
            place[key] = value
        return keys

    def _read(self, clause: Clause) -> None:
        schemes = clause.values(*_SCHEMES)
        if clause.form == "weights_alone":
            schemes = _for_weights_alone(schemes[0])
        if clause.form is None or (clause.form == "weights_alone" and not schemes):
            self.problems.append(_not_understood(clause))
            return

        settings: list[tuple[str, Any]] = []
        match clause.form:
            case "names" | "weights_alone":
                self._algorithms += clause.values("ALGORITHM")
                settings = [("export.format", export) for export in clause.values("EXPORT")]
            case "only_layers":
                self.layers.only += _layer_words(clause)
            case "exclusion" | "all_except":
                self.layers.excluded += _layer_words(clause)
            case "layer_schemes":
                for word in _layer_words(clause):
                    self._set(clause, self.layers.schemes, word, schemes[0])
            case "fp8_cache" | "plain_cache":
                settings = [("kv_cache", schemes.pop() if schemes else None)]
            case "fp8_attention":
                settings = [("attention", schemes.pop())]
            case "min_kv_scale":
                settings = [("min_kv_scale", _number_in(clause))]
            case "max_gap":
                settings = [("evaluation.max_gap", _number_in(clause) / (100 if clause.values("percent") else 1))]
            case "calibration":
                schemes = []
                for key, token in clause.groups.items():
                    value = token.typed.strip("'\"") if key == "dataset" else int(token.typed.replace(",", ""))
                    settings.append((f"calibration.{key}", value))

        for scheme in schemes:
            if clause.form != "layer_schemes":
                settings.append(("scheme", scheme))
            # A name such as Q4_K_M asks for its format too.
            export = catalog.format_of_scheme(scheme).export
            if export != catalog.default_format().export:
                settings.append(("export.format", export))
        for key, value in settings:
            self._set(clause, self._values, key, value)

    def _set(self, clause: Clause, mapping: dict[str, Any], key: str, value: Any) -> None:
        if mapping.setdefault(key, value) != value:
            self._refuse(f"'{clause.typed}' contradicts an earlier clause.", "Keep one of them.")

    def _refuse(self, message: str, fix: str) -> None:
        self.problems.append(Problem("quantize", message, fix))


def _layer_words(clause: Clause) -> list[str]:
    """A clause with no word for particular layers, as "fp8 for all layers" is, speaks of the rest."""
    words = [REST if patterns_of(word) == patterns_of(REST) else word for word in clause.values(*_LAYERS)]
    return [word.lower() if patterns_of(word) else word for word in words] or [REST]


def _number_in(clause: Clause) -> float:
    return float(clause.values("NUMBER", "DECIMAL")[0].replace(",", ""))


def _quantizes_activations(scheme: str) -> bool:
    return scheme in catalog.schemes() and catalog.schemes()[scheme].activations is not None


def _for_weights_alone(scheme: str) -> list[str]:
    if not _quantizes_activations(scheme):
        return [scheme]
    return [name for name in catalog.schemes() if name == f"{scheme}_weight_only"]


def _not_understood(clause: Clause) -> Problem:
    if clause.values("not"):
        fix = "Say only what you want: what you leave out is off, and `exclude X` keeps X unquantized."
        return Problem("quantize", f"'{clause.typed}' is a negation, which is not understood.", fix)
    advice = advice_on(clause.typed)
    if patterns_of(clause.typed):
        advice = f"Say what to do with those layers, as in `{clause.typed} in fp8` or `exclude {clause.typed}`."
    for word in clause.values("WORD", "LAYERS"):
        if not advice and not patterns_of(word) and (close := misspelt(word.lower(), known_words())):
            advice = f"{did_you_mean(close)} {_EXAMPLES}"
    return Problem("quantize", f"'{clause.typed}' is not understood.", advice or _EXAMPLES)


def _other_meanings(clause: Clause) -> Iterator[str]:
    """Yields what an ambiguous clause was taken to mean, and how to ask for the other meaning."""
    symbols = {token.symbol for token in clause.tokens}
    taken = f"'{clause.typed}' was taken to mean"
    for token in clause.tokens:
        loose = read_conf("words")["loose_schemes"].get(token.value)
        if loose and plain(token.typed) in loose["names"]:
            yield f"'{token.typed}' was taken to mean {token.value}: {loose['note']}"
    if clause.form == "fp8_attention" and "computation" not in symbols:
        yield (
            f"{taken} that attention is computed in FP8, which needs `fp8 kv cache` too. "
            "To store the weights of the attention layers in FP8 instead, write `attention layers in fp8`."
        )
    elif clause.form in ("layer_schemes", "only_layers") and {"fp8", "attention"} <= symbols:
        if symbols.isdisjoint(("layers", "weights", "LAYERS")):
            yield (
                f"{taken} that the weights of the attention layers are stored in FP8. "
                "To have attention itself computed in FP8 instead, write `fp8 attention computation, fp8 kv cache`."
            )
    elif clause.form == "names" and "weights" in symbols:
        for scheme in filter(_quantizes_activations, clause.values(*_SCHEMES)):
            yield (
                f"{taken} the scheme {scheme}, which quantizes activations too. "
                "For weights alone, write uint4_wo_32 or mxfp4_weight_only."
            )


def _other_groupings(clause: Clause, following: Clause) -> Iterator[str]:
    """Yields a note if some layers between two clauses could have gone with either."""
    *_, last = _layer_words(clause)
    first, *others = _layer_words(following)
    if clause.form == "layer_schemes" and following.form == "exclusion" and following.joint is None and last != REST:
        yield (
            f"'{following.typed}' was taken to mean that those layers are not quantized at all. "
            f"To give them another scheme instead, write a clause such as `{first} in ptpc_fp8`."
        )
    meet = clause.tokens[-1].symbol in (*_LAYERS, "layers") and following.tokens[0].symbol in _LAYERS
    if not meet or following.form != "layer_schemes":
        return
    if clause.form == "exclusion" and following.joint == "and":
        yield (
            f"'{clause.typed} and {following.typed}' was taken to mean that {last} is not quantized at all. "
            f"To give it that scheme too, write `{last} in {following.values(*_SCHEMES)[0]}` as a clause of its own."
        )
    elif clause.form == "layer_schemes" and others:
        yield (
            f"'{first}' was taken to go with '{following.typed}', and not with '{clause.typed}'. "
            f"To choose, give it a clause of its own, such as `{first} in ptpc_fp8`."
        )
