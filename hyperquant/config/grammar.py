"""Splits a request in words into tokens, and those into clauses, by the vocabulary and grammar in conf/words.yaml."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from hyperquant.config import catalog, layer_words, recipes
from hyperquant.core.conf import names_in, read_conf

_WORD = re.compile(
    r"""'[^']+' | "[^"]+"
    | \d{1,3}(?:,\d{3})+\b | [\d.]+(?=%)
    | (?:first|last):\d+
    | <= | [=:,;\n]
    | [^\s,;=:]*/[^\s,;]*  # A path may hold = and :.
    | [^\s,;=:]+""",
    re.IGNORECASE | re.VERBOSE,
)
_MOST_WORDS_IN_A_PHRASE = 4
_JOINTS = (",", "and")


@dataclass(frozen=True)
class Token:
    """A word or a phrase. Its `symbol` is the grammar's word for it, or its kind, such as SCHEME."""

    symbol: str
    value: str
    """The name of the scheme, algorithm or export, and for any other token what was typed."""
    typed: str
    start: int


@dataclass(frozen=True)
class Clause:
    """Tokens that say one thing. `form` is its key in the grammar, and is None if no rule covers them."""

    form: str | None
    typed: str
    tokens: list[Token]
    groups: dict[str, Token]
    """The tokens that the rule names."""
    joint: str | None
    """What stands between the clause before and this one."""

    def values(self, *symbols: str) -> list[str]:
        """Returns the values of the tokens that have one of these symbols."""
        return [token.value for token in self.tokens if token.symbol in symbols]


def clauses_in(text: str) -> Iterator[Clause]:
    """Yields the text's clauses. What no rule covers is a clause too, up to the next comma or "and"."""
    tokens = list(_tokens_in(text))
    start, joint = 0, None
    while tokens:
        if tokens[0].symbol in _JOINTS:
            first = tokens.pop(0)
            start, joint = first.start + len(first.typed), first.symbol
            continue
        form, length, groups = _longest_clause(tokens)
        taken, tokens = tokens[:length], tokens[length:]
        end = tokens[0].start if tokens else len(text)
        yield Clause(form, text[start:end].strip(), taken, groups, joint)
        start, joint = end, None


def _longest_clause(tokens: list[Token]) -> tuple[str | None, int, dict[str, Token]]:
    """The form, the number of tokens and the named tokens of the clause with which these tokens start."""
    symbols = "".join(f"{token.symbol} " for token in tokens)
    matches = [(form, match) for form, rule in _rules() if (match := rule.match(symbols))]
    if not matches:
        joints = (number for number, token in enumerate(tokens) if token.symbol in _JOINTS)
        return None, next(joints, len(tokens)), {}
    form, match = max(matches, key=lambda found: found[1].end())
    names = filter(match.group, match.groupdict())
    return form, match[0].count(" "), {name: tokens[symbols.count(" ", 0, match.start(name))] for name in names}


@cache
def _rules() -> list[tuple[str, re.Pattern[str]]]:
    """Each rule as a regular expression for symbols that are each followed by a space."""
    table = read_conf("words")

    def translate(piece: re.Match[str]) -> str:
        if piece["part"]:
            return f"(?:{compiled(table['parts'][piece['part']])})"
        if piece["symbol"]:
            return r"(?:\S+ )" if piece["symbol"] == "ANY" else f"(?:{piece['symbol']} )"
        return piece[0].strip()

    def compiled(rule: str) -> str:
        return re.sub(r"\?P<\w+>|<(?P<part>\w+)>|(?P<symbol>\w+|,)|\s", translate, rule)

    return [
        (form, re.compile(compiled(f"{rule} (?= <end>)"))) for form, rules in table["clauses"].items() for rule in rules
    ]


def _tokens_in(text: str) -> Iterator[Token]:
    # A full stop ends a clause, unless it lies within a name or a number.
    words = list(_WORD.finditer(re.sub(r"\.(?=\s|$)", ";", text)))
    while words:
        for length in range(min(len(words), _MOST_WORDS_IN_A_PHRASE), 0, -1):
            phrase = " ".join(word[0] for word in words[:length])
            symbol, name = _vocabulary().get(layer_words.plain(phrase), (None, None))
            if symbol or length == 1 or layer_words.patterns_of(phrase):
                break
        start = words[0].start()
        typed = text[start : words[length - 1].end()]
        if symbol != "filler":
            yield Token(symbol or _kind_of(phrase), name or typed, typed, start)
        del words[:length]


def _kind_of(word: str) -> str:
    if re.fullmatch(r"\d{1,7}|\d{1,3}(,\d{3})+", word):
        return "NUMBER"
    if re.fullmatch(r"\d*\.?\d+(e-?\d+)?", word):
        return "DECIMAL"
    if layer_words.patterns_of(word) or re.fullmatch(r"[\w?\[\]-]*[_.*][\w.*?\[\]-]*", word):
        return "LAYERS"
    # "fp8 for mi300x" has the form of "fp8 for attention".
    if advice_on(word) or not re.fullmatch(r"[\w-]+", word):
        return "OTHER"
    return "WORD"


@cache
def _vocabulary() -> dict[str, tuple[str, str | None]]:
    """For each known phrase, its symbol and any name that it stands for."""
    table = read_conf("words")
    known: dict[str, tuple[str, str | None]] = dict.fromkeys(table["filler"], ("filler", None))
    for word, synonyms in table["words"].items():
        known |= dict.fromkeys((word, *synonyms), (word, None))
    for name in (*catalog.algorithms(), *catalog.algorithm_aliases()):
        known[name] = ("ALGORITHM", catalog.algorithm_aliases().get(name, name))

    default = catalog.default_format()
    schemes = {name: name for name in default.schemes} | default.aliases
    for name, synonyms in table["schemes"].items():
        schemes |= dict.fromkeys(synonyms, name)
    for name, entry in table["loose_schemes"].items():
        schemes |= dict.fromkeys(entry["names"], name)
    for entry in catalog.formats().values():
        if entry.export != default.export and not entry.in_words:
            known[entry.export] = ("EXPORT", entry.export)
        for name in entry.schemes:
            if any(fnmatchcase(name, pattern) for pattern in entry.in_words):
                schemes |= dict.fromkeys((name, f"{entry.export} {name}", f"{name} {entry.export}"), name)
    for phrase, name in schemes.items():
        known[phrase] = ("fp8" if name == "fp8" else "SCHEME", name)
    return {layer_words.plain(phrase): meaning for phrase, meaning in known.items()}


def known_words() -> list[str]:
    """Returns the words that a misspelt one may have meant."""
    own_words = [word for word in read_conf("words")["words"] if len(word) > 5]
    return [*catalog.schemes(), *catalog.algorithms(), *layer_words.everyday_words(), *own_words]


def advice_on(words: str) -> str | None:
    """If the words speak of something known that is no clause, such as a GPU, returns how to say that."""
    for word in words.lower().split():
        if word in names_in("gpu"):
            return f"Name the GPU outside the words, with gpu={word}."
        if word in names_in("engines"):
            return f"Name the engine outside the words, with engine={word}."
        if "_" in word and word in recipes.available() and word not in catalog.schemes():
            return f"{word} is a recipe, so write recipe={word}."
    for pattern, advice in read_conf("words")["advice"].items():
        if re.search(pattern, words, re.IGNORECASE):
            return str(advice)
    return None
