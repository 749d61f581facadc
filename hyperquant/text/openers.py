"""The tokens with which prompts may open, on which a model's attention sinks are tried."""

from collections import Counter
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

from hyperquant.core.errors import RunError
from hyperquant.text.messages import Conversation
from hyperquant.text.template import Template
from hyperquant.text.tokens import Sample, opening_tokens, written_tokens

MOST_OPENERS = 512


def openers(samples: list[Sample], tokenizer: Any, most: int) -> list[int]:
    """Return up to `most` different tokens with which a prompt may start. The chat template's is the first.

    Up to half are those of prompts that start with the samples' words. The rest are the samples' commonest tokens,
    since a space or a piece of a word can make the weakest sink. A tokenizer that adds BOS starts all prompts with it.
    """
    tokens = dict.fromkeys(usual_openers(tokenizer))
    if not opening_tokens(tokenizer):
        # The samples take turns, so that every kind of text has its share.
        by_sample = [tokenizer.decode(sample, skip_special_tokens=True).split() for sample in samples]
        for word in filter(None, chain.from_iterable(zip_longest(*by_sample))):
            if len(tokens) >= most // 2:
                break
            tokens.update(dict.fromkeys(written_tokens(word, tokenizer)[:1]))
        tokens.update(dict.fromkeys(token for token, _ in Counter(chain(*samples)).most_common(most)))
    return list(tokens)[:most]


def usual_openers(tokenizer: Any) -> list[int]:
    """Return the tokens that open most prompts: the chat template's first, and BOS if the tokenizer adds that."""
    of_chats = []
    if tokenizer.chat_template:
        with suppress(RunError):
            chat = Template(tokenizer, "a probe").write(Conversation([{"role": "user", "content": "Hello"}]))
            of_chats = written_tokens(chat, tokenizer)[:1]
    return of_chats + opening_tokens(tokenizer)
