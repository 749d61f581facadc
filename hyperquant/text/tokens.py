"""Turns documents into samples of token ids, and samples into batches that need no padding.

Samples for measuring are held out from those that were calibrated on.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.text.messages import Chat, Conversation
from hyperquant.text.notes import in_rows
from hyperquant.text.rows import Document
from hyperquant.text.sources import Corpus, TextSource, read_corpus
from hyperquant.text.template import TEMPLATE_DATE, Template

Sample = list[int]

_USUAL_CHARACTERS_PER_TOKEN = 8
# Cutting a text changes the tokens beside the cut, so it is made this far from those that are used.
_SPARE_TOKENS = 512
_MOST_TOKENS_COUNTED = 32_768
_PLAIN_ENGLISH = "The old mill by the river grinds wheat, and the town has had its bread from there for 70 years."
_DOCUMENTS_TRIED = 8
_CHARACTERS_TRIED = 2000
_MOST_WORDS_LOST = 0.2
_TOKENS_IN_A_PASSAGE = 32
# Different rows may well go on from one system prompt with the same few words, each of which ends a passage.
_PASSAGES_OF_A_COPY = 16


@dataclass(frozen=True)
class Text:
    """The samples that a model is fed, and what is known of each."""

    samples: list[Sample] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Where each comes from, such as "row 12", by which a report names it without quoting it."""
    kinds: list[str] = field(default_factory=list)
    """Only the built-in text has them."""
    warnings: list[str] = field(default_factory=list)
    """What fell short as the built-in text was mixed."""

    def __len__(self) -> int:
        return len(self.samples)

    @classmethod
    def numbered(cls, samples: list[Sample], word: str = "sample", kinds: Iterable[str] = ()) -> "Text":
        """Return the text of samples that have no rows, and are known by their order."""
        return cls(samples, [f"{word} {number + 1}" for number in range(len(samples))], list(kinds))

    def only(self, numbers: Sequence[int]) -> "Text":
        """Return the text of the samples with these indices."""
        kinds = [self.kinds[number] for number in numbers if self.kinds]
        return Text([self.samples[number] for number in numbers], [self.places[number] for number in numbers], kinds)


def tokenize(corpus: Corpus, tokenizer: Any) -> Text:
    """Return the corpus as samples of at most `seq_len` token ids, or raise RunError if none is usable."""
    if corpus.is_running_text:
        text = Text.numbered(_cut_running_text(corpus, tokenizer), "window")
    else:
        text = Text(_one_sample_per_document(corpus, tokenizer), [f"row {row}" for row in corpus.rows])
    # A single token predicts nothing.
    usable = [number for number, sample in enumerate(text.samples) if len(sample) > 1]
    if not usable:
        fix = "Use a longer text, or general."
        raise RunError(Problem(corpus.source.key, "No sample is longer than one token.", fix))
    return text.only(usable)


def template_warnings(corpus: Corpus, tokenizer: Any) -> list[str]:
    """Return a warning for each kind of content in the corpus's chats that does not reach the samples.

    Raises RunError if the template refuses a chat, and RequestError if no sample holds a word of the user's.
    """
    template, documents = _as_fed(corpus, tokenizer)
    if template is None:
        return []
    source = corpus.source
    rows_by_kind = defaultdict(list)
    long_preambles = {}
    most_counted = max(source.choice.seq_len, _MOST_TOKENS_COUNTED)
    for conversation in documents:
        if isinstance(conversation, str):
            continue
        for kind in template.ignored(conversation):
            rows_by_kind[kind].append(conversation.row)
        preamble = len(_first_tokens(template.preamble(conversation), tokenizer, most_counted))
        if preamble >= source.choice.seq_len:
            long_preambles[conversation.row] = preamble

    warnings = []
    for kind, rows in rows_by_kind.items():
        warnings.append(
            f"{in_rows(source.short_name, rows)}: The model's chat template leaves out {kind}, so the samples lack "
            "them. If you serve with another template, save that one with the model's tokenizer."
        )
    if long_preambles:
        longest = max(long_preambles.values())
        amount = f"{longest:,} tokens or more" if longest == most_counted else f"up to {longest:,} tokens"
        problem = Problem(
            in_rows(source.short_name, list(long_preambles)),
            f"The sample ends before the user's first words, because the system prompt and tools take {amount}.",
            f"Raise recipe.{source.purpose}.seq_len from {source.choice.seq_len} to well above that.",
        )
        if len(long_preambles) == len(documents):
            raise RequestError(problem)
        warnings.append(str(problem))
    return warnings


def require_round_trip(corpus: Corpus, tokenizer: Any) -> None:
    """Raise RequestError if the tokenizer garbles the corpus's start. Case, spacing and a rare character may change."""
    starts = [_words_of(document)[:_CHARACTERS_TRIED] for document in corpus.documents[:_DOCUMENTS_TRIED]]
    starts = starts or [_PLAIN_ENGLISH]
    typed = _word_counts(starts)
    decoded = _word_counts(tokenizer.decode(written_tokens(start, tokenizer)) for start in starts)
    lost = (typed - decoded).total() / max(typed.total(), 1)
    if lost > _MOST_WORDS_LOST:
        message = f"Its tokenizer does not give back {lost:.0%} of the words of the {corpus.source.purpose} text."
        fix = "Copy the tokenizer's files from the original model, or use a text in a script that the model reads."
        raise RequestError(Problem("model", message, fix))


def _words_of(document: Document) -> str:
    if isinstance(document, str):
        return document
    return "\n".join(message["content"] for message in document.messages)


def _word_counts(texts: Iterable[str]) -> Counter[str]:
    return Counter(re.findall(r"\w+", unicodedata.normalize("NFKC", "\n".join(texts)).casefold()))


def without_opening(text: str, tokenizer: Any) -> str:
    """Return a text without the BOS tokens that are spelt out at its start, if this tokenizer adds one itself."""
    opening = opening_tokens(tokenizer)
    spelling = tokenizer.decode(opening) if opening else ""
    while spelling and text.startswith(spelling):
        text = text.removeprefix(spelling)
    return text


def opening_tokens(tokenizer: Any) -> Sample:
    """Return the BOS token in a list if this tokenizer starts a text with one, or else an empty list."""
    first: Sample = tokenizer.encode("a")[:1]
    if first == [tokenizer.bos_token_id]:
        return first
    return []


def chat_tokens(chat: Chat, tokenizer: Any, open_reply: bool = False, date: datetime = TEMPLATE_DATE) -> Sample:
    """Return a chat's token ids in the model's template. With `open_reply` they end where the next reply begins."""
    return written_tokens(Template(tokenizer, "model", date).write(Conversation(chat), open_reply), tokenizer)


def written_tokens(text: str, tokenizer: Any) -> Sample:
    """Return the token ids of a text with no BOS token added, since a template writes its own."""
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def in_equal_windows(samples: list[Sample]) -> list[Sample]:
    """Join the samples and cut them again, into windows as long as the longest; a shorter rest is left out.

    Quark's algorithms need one length, and this gives it without padding.
    """
    length = max(len(sample) for sample in samples)
    ids = list(chain.from_iterable(samples))
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def in_batches(samples: list[Sample], batch_size: int) -> list[list[Sample]]:
    """Return batches of up to `batch_size` samples of one length.

    The longest come first, so that a lack of memory shows early.
    """
    batches = []
    for _, same_length in groupby(sorted(samples, key=len, reverse=True), len):
        while batch := list(islice(same_length, batch_size)):
            batches.append(batch)
    return batches


def _cut_running_text(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    choice = corpus.source.choice
    opening = opening_tokens(tokenizer)
    ids = written_tokens(without_opening(str(corpus.documents[0]), tokenizer), tokenizer)
    step = choice.seq_len - len(opening)
    starts = range(0, len(ids), step)[: choice.samples]
    return [opening + ids[start : start + step] for start in starts]


def _one_sample_per_document(corpus: Corpus, tokenizer: Any) -> list[Sample]:
    source = corpus.source
    template, documents = _as_fed(corpus, tokenizer)
    samples = []
    for fed in documents:
        if isinstance(fed, str):
            keeps_end = getattr(tokenizer, "truncation_side", None) == "left"
            used = _enough_of(without_opening(fed, tokenizer), tokenizer, source.choice.seq_len, keeps_end)
            samples.append(tokenizer.encode(used, truncation=True, max_length=source.choice.seq_len))
        elif template:
            samples.append(_first_tokens(template.write(fed), tokenizer, source.choice.seq_len))
        else:
            message = "It holds chats, but the model has no chat template."
            raise RunError(Problem(source.key, message, "Use plain text."))
    return samples


def _as_fed(corpus: Corpus, tokenizer: Any) -> tuple[Template | None, list[Document]]:
    """Return the model's chat template, if it has one and the corpus has chats, and the documents.

    A prompt and its reply become plain text if there is no template, or if they are written in it already.
    """
    documents = list(corpus.documents)
    chats = {at: document for at, document in enumerate(documents) if isinstance(document, Conversation)}
    template = Template(tokenizer, corpus.source.name) if chats and tokenizer.chat_template else None
    for at, chat in chats.items():
        if chat.plain_text is not None and (template is None or template.has_written(chat.plain_text)):
            documents[at] = chat.plain_text
    return template, documents


def _first_tokens(text: str, tokenizer: Any, count: int) -> Sample:
    return written_tokens(_enough_of(text, tokenizer, count), tokenizer)[:count]


def _enough_of(text: str, tokenizer: Any, count: int, keeps_end: bool = False) -> str:
    """Return a start of the text that has the same first `count` tokens, or an end that has the same last ones.

    A tokenizer takes hundreds of bytes for each character, even of what it then truncates.
    """
    needed = count + _SPARE_TOKENS
    length = needed * _USUAL_CHARACTERS_PER_TOKEN
    while length < len(text):
        part = text[-length:] if keeps_end else text[:length]
        if len(written_tokens(part, tokenizer)) >= needed:
            return part
        length *= 2
    return text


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
            own = {passage for passage in _passages_of(sample) if counts[passage] == 1 and seen[passage] <= 1}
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
    return Counter(chain.from_iterable(map(_passages_of, set(map(tuple, samples)))))


def _passages_of(sample: Sequence[int]) -> set[tuple[int, ...]]:
    """A sample that is shorter than a passage is one."""
    return set(passages(sample, min(len(sample), _TOKENS_IN_A_PASSAGE)))


def passages(ids: Sequence[int], length: int) -> Iterator[tuple[int, ...]]:
    """Yield every run of `length` tokens, in the order of their starts."""
    for start in range(len(ids) - length + 1):
        yield tuple(ids[start : start + length])
