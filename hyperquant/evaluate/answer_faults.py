"""Finds what is wrong with the form of generated answers, and says whether the export's are clearly worse."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy

from hyperquant.core.measurements import AnswerFault, AnswerLength
from hyperquant.evaluate.intervals import bootstrap, difference_of_shares
from hyperquant.text.prompts import Prompt
from hyperquant.text.thoughts import after_thoughts
from hyperquant.text.tokens import passages

# The gate is missed if a whole interval lies above these.
MOST_ADDED_FAULTS = 0.02
MOST_LENGTH_RATIO = 1.15

_TOKENS_IN_A_PASSAGE = 8
_FEWEST_TOKENS_IN_A_LOOP = 32
_DRAWS = 2000
_START_OF_JSON = re.compile(r"""\{|\[\s*([\[\]{"'\d-]|true|false|null)""")


@dataclass(frozen=True)
class Written:
    """What a model wrote for one prompt."""

    text: str
    tokens: int
    has_ended: bool
    """Whether the model ended it, and not the limit on its length."""


def faults_of(answer: Written, prompt: Prompt, tokenizer: Any) -> dict[str, bool]:
    """Returns for each fault that an answer to this prompt can have whether this one has it."""
    faults = {
        "loops": loops(tokenizer.encode(answer.text, add_special_tokens=False)),
        "never ends": not answer.has_ended,
    }
    said = after_thoughts(answer.text) or answer.text
    if prompt.tools:
        faults["breaks its tool call"] = not calls_a_tool(said, prompt.tools)
    elif prompt.wants_json:
        faults["breaks its JSON"] = not starts_sound_json(said)
    return faults | {"has any fault": any(faults.values())}


def loops(tokens: list[int]) -> bool:
    """Returns whether over half of an answer's passages repeat earlier ones, in all of it or in its second half."""
    for part in (tokens, tokens[len(tokens) // 2 :]):
        found = list(passages(part, _TOKENS_IN_A_PASSAGE))
        if len(part) >= _FEWEST_TOKENS_IN_A_LOOP and 2 * len(set(found)) < len(found):
            return True
    return False


def starts_sound_json(text: str) -> bool:
    """Returns whether the text has an object or an array in it, and the first of them can be parsed."""
    start = _START_OF_JSON.search(text)
    try:
        return start is not None and bool(json.JSONDecoder().raw_decode(text, start.start()))
    except (ValueError, RecursionError):
        return False


def calls_a_tool(text: str, tools: dict[str, list[str]]) -> bool:
    """Returns whether the text names a tool with its required parameters, and any JSON in it can be parsed.

    Models write calls in JSON, XML or Python, so only what all of those share is asked for.
    """

    def names(word: str) -> bool:
        return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", text))

    is_named = any(all(map(names, (name, *required))) for name, required in tools.items())
    return is_named and ('{"' not in re.sub(r"\s", "", text) or starts_sound_json(text))


def fault_rows(source: list[dict[str, bool]], export: list[dict[str, bool]]) -> tuple[AnswerFault, ...]:
    """Returns a row for each fault, given both models' `faults_of` each prompt."""
    rows = []
    for fault in ("loops", "never ends", "breaks its JSON", "breaks its tool call", "has any fault"):
        pairs = [(one[fault], other[fault]) for one, other in zip(source, export, strict=True) if fault in one]
        if pairs:
            interval = difference_of_shares(pairs.count((False, True)), pairs.count((True, False)), len(pairs))
            in_source, in_export = map(sum, zip(*pairs, strict=True))
            counts = {"prompts": len(pairs), "source": in_source, "export": in_export}
            rows.append(AnswerFault(fault=fault, **counts, interval=interval, missed=interval[0] > MOST_ADDED_FAULTS))
    return tuple(rows)


def length_row(source: list[Written], export: list[Written]) -> AnswerLength:
    """Returns both models' mean length, with an interval for the export's over the source's."""
    before, after = (numpy.array([max(answer.tokens, 1) for answer in answers]) for answers in (source, export))
    interval = bootstrap(lambda drawn: float(after[drawn].sum() / before[drawn].sum()), len(before), _DRAWS)
    missed = interval is not None and interval[0] > MOST_LENGTH_RATIO
    return AnswerLength(source=before.mean(), export=after.mean(), interval=interval, missed=missed)
