"""Turns documents into samples of token ids, and samples into batches that need no padding."""

from collections import defaultdict
from datetime import datetime
from itertools import chain
from typing import Any

from hyperquant.core.errors import Problem, RunError
from hyperquant.text.rows import Chat
from hyperquant.text.sources import Corpus

Sample = list[int]
# Some chat templates print today's date, which would make tomorrow's run differ.
_TEMPLATE_DATE = datetime(2026, 1, 1)


def tokenize(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    source = corpus.source
    length, count = source.choice.seq_len, source.choice.samples
    if corpus.is_running_text:
        opening = opening_tokens(tokenizer)
        ids = tokenizer.encode(corpus.documents[0], add_special_tokens=False, verbose=False)
        step = length - len(opening)
        samples = [opening + ids[start : start + step] for start in range(0, len(ids), step)][:count]
    else:
        if not tokenizer.chat_template and any(isinstance(document, list) for document in corpus.documents):
            raise RunError(
                Problem(source.key, "It holds chats, but the model has no chat template.", "Use plain text.")
            )
        samples = [
            tokenizer.encode(document, truncation=True, max_length=length)
            if isinstance(document, str)
            else chat_tokens(document, tokenizer)[:length]
            for document in corpus.documents
        ]
    # A single token predicts nothing.
    if samples := [sample for sample in samples if len(sample) > 1]:
        return samples
    raise RunError(Problem(source.key, "No sample is longer than one token.", "Use a longer text, or self."))


def opening_tokens(tokenizer: Any) -> Sample:
    """The BOS token, if this tokenizer starts a text with one."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def chat_tokens(chat: Chat, tokenizer: Any, open_reply: bool = False, date: datetime | None = _TEMPLATE_DATE) -> Sample:
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=open_reply, strftime_now=(date or datetime.now()).strftime
    )
    # The template has written the BOS token already.
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def in_equal_windows(samples: list[Sample]) -> list[Sample]:
    """Quark's algorithms need one length, so the samples are joined and cut again, instead of padded."""
    length = max(map(len, samples))
    ids = list(chain.from_iterable(samples))
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def in_batches(samples: list[Sample], batch_size: int) -> list[list[Sample]]:
    """Only samples of one length share a batch. The longest come first, so that a lack of memory shows early."""
    by_length = defaultdict(list)
    for sample in sorted(samples, key=len, reverse=True):
        by_length[len(sample)].append(sample)
    return [
        same[start : start + batch_size] for same in by_length.values() for start in range(0, len(same), batch_size)
    ]
