"""Keeps a model from being measured on text that it was calibrated on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.text.sources import Corpus, TextSource, read_corpus
from hyperquant.text.tokens import Sample, Text, tokenize

_TOKENS_IN_A_PASSAGE = 32
# Different rows may well go on from one system prompt with the same few words, each of which ends a passage.
_PASSAGES_OF_A_COPY = 16


def held_out(corpus: Corpus, tokenizer: Any, calibrated: Text, calibration: TextSource) -> Text:
    """Return the corpus's samples, with later ones in place of those that were `calibrated` on.

    Raises RequestError if none is left.
    """
    source = corpus.source
    seen = _passage_counts(calibrated.samples)
    # Rows that are cut early, or read from another column, need share no passage.
    is_same_table = source.name == calibration.name and Path(source.name).is_absolute() and not corpus.is_running_text
    rows_seen = set(calibrated.places if is_same_table else ())

    def unseen_in(text: Text) -> list[int]:
        # A passage that different samples share is a system prompt or the like, and tells nothing of their text.
        counts = _passage_counts(text.samples)
        numbers = []
        for number, sample in enumerate(text.samples):
            own = {passage for passage in _passages(sample) if counts[passage] == 1 and seen[passage] <= 1}
            is_a_copy = sum(seen[passage] for passage in own) >= max(1, min(_PASSAGES_OF_A_COPY, len(own)))
            if not is_a_copy and text.places[number] not in rows_seen:
                numbers.append(number)
        return numbers

    text = tokenize(corpus, tokenizer)
    if len(unseen_in(text)) < len(text):
        most_seen = max(len(calibrated), sum(map(len, calibrated.samples)) // (source.choice.seq_len - 1)) + 1
        more = source.choice.model_copy(update={"samples": source.choice.samples + most_seen})
        text = tokenize(read_corpus(replace(source, choice=more)), tokenizer)
    unseen = unseen_in(text)[: source.choice.samples]
    if not unseen:
        message = f"All of {source.short_name} is calibrated on, so the fidelity would look better than it is."
        fix = f"Lower recipe.calibration.samples from {calibration.choice.samples}, or name another text, or general."
        raise RequestError(Problem(source.key, message, fix))
    return text.only(unseen)


def _passage_counts(samples: list[Sample]) -> Counter[tuple[int, ...]]:
    """In how many different samples each passage is."""
    counts: Counter[tuple[int, ...]] = Counter()
    for sample in set(map(tuple, samples)):
        counts.update(set(_passages(list(sample))))
    return counts


def _passages(sample: Sample) -> Iterator[tuple[int, ...]]:
    """A sample that is shorter than a passage is one."""
    for start in range(max(1, len(sample) - _TOKENS_IN_A_PASSAGE + 1)):
        yield tuple(sample[start : start + _TOKENS_IN_A_PASSAGE])
