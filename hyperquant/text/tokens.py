"""Turns documents into samples of token ids, and samples into batches that need no padding."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from hyperquant.core.errors import Problem, RunError
from hyperquant.text.rows import Chat
from hyperquant.text.sources import Corpus

Sample = list[int]
# Some chat templates print today's date, which would make tomorrow's run differ.
_TEMPLATE_DATE = datetime(2026, 1, 1)


def tokenize(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    """Return the corpus as samples of at most `seq_len` token ids, or raise RunError if none is usable."""
    if corpus.is_running_text:
        samples = _cut_running_text(corpus, tokenizer)
    else:
        samples = _one_sample_per_document(corpus, tokenizer)
    # A single token predicts nothing.
    usable = [sample for sample in samples if len(sample) > 1]
    if not usable:
        fix = "Use a longer text, or self."
        raise RunError(Problem(corpus.source.key, "No sample is longer than one token.", fix))
    return usable


def opening_tokens(tokenizer: Any) -> Sample:
    """Return the BOS token in a list if this tokenizer starts a text with one, or else an empty list."""
    first: Sample = tokenizer.encode("a")[:1]
    if first == [tokenizer.bos_token_id]:
        return first
    return []


def chat_tokens(chat: Chat, tokenizer: Any, open_reply: bool = False, date: datetime | None = _TEMPLATE_DATE) -> Sample:
    """Return the token ids of a chat in the model's template.

    With `open_reply` they end where the assistant's reply begins. The template is told `date`, or today's for None.
    """
    if date is None:
        date = datetime.now()
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=open_reply, strftime_now=date.strftime
    )
    # The template has written the BOS token already.
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def in_equal_windows(samples: list[Sample]) -> list[Sample]:
    """Join the samples and cut them again, into windows as long as the longest; a shorter rest is left out.

    Quark's algorithms need one length, and this gives it without padding.
    """
    length = max(len(sample) for sample in samples)
    ids = []
    for sample in samples:
        ids.extend(sample)
    windows = []
    for start in range(0, len(ids) - length + 1, length):
        windows.append(ids[start : start + length])
    return windows


def in_batches(samples: list[Sample], batch_size: int) -> list[list[Sample]]:
    """Return batches of up to `batch_size` samples of one length.

    The longest come first, so that a lack of memory shows early.
    """
    by_length = defaultdict(list)
    for sample in sorted(samples, key=len, reverse=True):
        by_length[len(sample)].append(sample)
    batches = []
    for same_length in by_length.values():
        for start in range(0, len(same_length), batch_size):
            batches.append(same_length[start : start + batch_size])
    return batches


def _cut_running_text(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    choice = corpus.source.choice
    opening = opening_tokens(tokenizer)
    ids = tokenizer.encode(corpus.documents[0], add_special_tokens=False, verbose=False)
    step = choice.seq_len - len(opening)
    samples = []
    for start in range(0, len(ids), step):
        samples.append(opening + ids[start : start + step])
    return samples[: choice.samples]


def _one_sample_per_document(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    source = corpus.source
    samples = []
    for document in corpus.documents:
        if isinstance(document, str):
            samples.append(tokenizer.encode(document, truncation=True, max_length=source.choice.seq_len))
        elif tokenizer.chat_template:
            samples.append(chat_tokens(document, tokenizer)[: source.choice.seq_len])
        else:
            message = "It holds chats, but the model has no chat template."
            raise RunError(Problem(source.key, message, "Use plain text."))
    return samples
