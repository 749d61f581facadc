"""Measures of how much a text can teach about a model's activations. docs/algorithms.md has the figures behind them."""

from collections import Counter
from itertools import chain
from typing import Any

from hyperquant.text.tokens import Sample, passages

_BULK = 0.9
_LEAST_VARIETY = 16
# Even good text has few different tokens where the vocabulary is of single bytes or letters.
_MOST_SHARE_OF_VOCABULARY = 1 / 32
_PASSAGE = 8
# What a token decodes to if it holds only some of a letter's bytes.
_PART_OF_A_LETTER = "\ufffd"


def variety(samples: list[Sample], tokenizer: Any, enough: int) -> int:
    """Return how many different tokens with a letter make up nine tenths of the samples, counting up to `enough`.

    The rarest tenth is too little to outweigh the rest. Digits and punctuation, however mixed, teach nothing of words.
    """
    counts = Counter(chain.from_iterable(samples))
    uncovered = _BULK * counts.total()
    found = 0
    for token, count in counts.most_common():
        if uncovered <= 0 or found == enough:
            break
        uncovered -= count
        text = tokenizer.decode([token])
        if _PART_OF_A_LETTER in text or any(map(str.isalpha, text)):
            found += 1
    return found


def least_variety(tokenizer: Any) -> int:
    """Return the `variety` below which what is learnt from a text may do more harm than good."""
    return min(_LEAST_VARIETY, int(tokenizer.vocab_size * _MOST_SHARE_OF_VOCABULARY))


def repeated_share(samples: list[Sample]) -> float:
    """Return the share of the samples' passages of eight tokens that have come before."""
    counts = Counter(chain.from_iterable(passages(sample, _PASSAGE) for sample in samples))
    if not counts:
        return 0
    return 1 - len(counts) / counts.total()
