"""Finds the names that a wrong word may have been meant for. A name that only shares some letters is never offered."""

import re
from collections.abc import Iterable
from itertools import groupby

_MOST_OFFERED = 3
_LONGEST_WORD = 200
_SHORTEST_STEM = 4
_SHARED_STEM = 7
# Below this length, one other first letter or one digit fewer makes another name: v100 and a10 are not a100.
_LONG_NAME = 6
_LENGTH_FOR_TWO_TYPOS = 8


def nearest(word: str, choices: Iterable[str]) -> list[str]:
    """Return up to three choices that `word` misspells or, failing that, that share its stem or its whole words."""
    choices = list(choices)
    return misspelt(word, choices) or _with_the_same_stem(word, choices) or _with_shared_words(word, choices)


def misspelt(word: str, choices: Iterable[str]) -> list[str]:
    """Return up to three choices that `word` differs from only by typos, and by the fewest."""
    typed = "".join(_parts(word))
    ranks: dict[str, float] = {}
    for choice in choices:
        name = "".join(_parts(choice))
        typos = _typos(typed, name)
        if typos is not None:
            # Two letters in the wrong order are the likeliest typo.
            ranks[choice] = typos - (sorted(typed) == sorted(name)) / 2
    return _best(ranks)


def _with_the_same_stem(word: str, choices: list[str]) -> list[str]:
    typed = "".join(_parts(word))
    of_one_word = [choice for choice in sorted(choices) if len(_parts(choice)) == 1]
    return [choice for choice in of_one_word if _has_the_stem_of(typed, choice.lower())][:_MOST_OFFERED]


def _with_shared_words(word: str, choices: list[str]) -> list[str]:
    """As int4 is in int4_awq, and h100 in nvidia_h100. Those with the fewest other words come first."""
    typed = set(_parts(word))
    ranks: dict[str, float] = {}
    for choice in choices:
        name = set(_parts(choice))
        shared = typed & name
        if shared in (typed, name) and len("".join(shared)) > 1 and 2 * len(shared) >= len(typed) - 1:
            ranks[choice] = len(typed ^ name)
    return _best(ranks)


def _best(ranks: dict[str, float]) -> list[str]:
    least = min(ranks.values(), default=0)
    return sorted(choice for choice in ranks if ranks[choice] == least)[:_MOST_OFFERED]


def _parts(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name[:_LONGEST_WORD].lower())


def _has_the_stem_of(typed: str, name: str) -> bool:
    """As calib has of calibration, benchmark of bench, and evaluation of evaluate."""
    if name.startswith(typed):
        return len(typed) >= _SHORTEST_STEM
    if not (typed + name).isalpha() or len(name) <= _SHORTEST_STEM:
        return False
    return typed.startswith(name[:_SHARED_STEM])


def _typos(typed: str, name: str) -> int | None:
    """How many typos turn one into the other, or None if they are different words."""
    if typed == name:
        return 0
    allowed = 1
    if len(name) >= _LENGTH_FOR_TWO_TYPOS and typed[:1] == name[:1]:
        allowed = 2
    if min(len(typed), len(name)) < 3 or abs(len(typed) - len(name)) > allowed or _other_numbers(typed, name):
        return None
    if len(name) < _LONG_NAME and typed[0] != name[0] and sorted(typed) != sorted(name):
        return None
    typos = _edit_distance(typed, name)
    if typos > allowed:
        return None
    return typos


def _other_numbers(typed: str, name: str) -> bool:
    """int4 is no typo for int8. Digits may only be swapped or repeated."""
    typed_digits = re.findall(r"\d", typed)
    name_digits = re.findall(r"\d", name)
    if not typed_digits or not name_digits or sorted(typed_digits) == sorted(name_digits):
        return False
    if len(typed_digits) < len(name_digits) and len(name) < _LONG_NAME:
        return True
    return [digit for digit, _ in groupby(typed_digits)] != [digit for digit, _ in groupby(name_digits)]


def _edit_distance(first: str, second: str) -> int:
    """The fewest letters to add, drop, change or swap with a neighbour."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and letter == second[j - 2] and other == first[i - 2]:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
