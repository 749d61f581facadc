"""The text source `general`: a seeded mixture of the model-written rows in conf/general.

Its chats are rewritten for a model whose template lacks tools or a system role, or that has none. Users' own chats
never are, since they stand for what a server sees.
"""

import hashlib
import json
from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hyperquant.config.schema import TextChoice
from hyperquant.core.errors import RunError
from hyperquant.core.locations import CONF
from hyperquant.core.private import GENERAL
from hyperquant.text.messages import Conversation
from hyperquant.text.rows import Document
from hyperquant.text.sources import TextSource
from hyperquant.text.template import Template
from hyperquant.text.tokens import Sample, Text, opening_tokens, written_tokens


def mix(source: TextSource, tokenizer: Any) -> Text:
    """Return the samples that the source asks for, each of `seq_len` tokens unless the text runs out in it.

    Every kind has one sample before any has two, and then its share of the rows. No token is used twice.
    """
    choice = source.choice
    writer = _Writer(source, tokenizer)
    supplies = [_Supply(kind, rows, writer) for kind, rows in _rows_by_kind(source).items()]

    samples: list[Sample] = []
    kinds = []
    while len(samples) < choice.samples:
        supplies.sort(key=_Supply.turn)
        sample = list(writer.opening)
        tokens_by_kind: Counter[str] = Counter()
        # Other kinds are joined on only when the first has run out.
        for supply in supplies:
            ids = supply.take(choice.seq_len - len(sample))
            sample += ids
            tokens_by_kind[supply.kind] = len(ids)
        # A single token predicts nothing.
        if len(sample) < 2:
            break
        samples.append(sample)
        kinds.append(tokens_by_kind.most_common(1)[0][0])

    warnings = writer.warnings()
    found, wanted = sum(map(len, samples)), choice.samples * choice.seq_len
    if found != wanted:
        warnings.append(
            f"{GENERAL} gives only {found:,} of the {wanted:,} {source.purpose} tokens, in {len(samples)} of the "
            f"{choice.samples} samples. For more, set {source.key} to a file or a data set."
        )
    return replace(Text.numbered(samples, kinds=kinds), warnings=warnings)


def probe(tokenizer: Any, samples: int, seq_len: int) -> list[Sample]:
    """Return a few samples of the evaluation text, for a check that only needs some ordinary input."""
    return mix(TextSource("evaluation", GENERAL, TextChoice(samples=samples, seq_len=seq_len)), tokenizer).samples


def _rows_by_kind(source: TextSource) -> dict[str, list[Document]]:
    """Return the rows for the source's purpose, in the order that its seed gives them."""
    lines = (CONF / GENERAL / f"{source.purpose}.jsonl").read_bytes().splitlines()

    # Python does not promise the same shuffle in every version.
    def rank(line: bytes) -> bytes:
        return hashlib.sha256(b"%d %b" % (source.choice.seed, line)).digest()

    rows: dict[str, list[Document]] = {}
    for line in sorted(lines, key=rank):
        row = json.loads(line)
        document = row.get("text") or Conversation(row["messages"], row.get("tools", []))
        rows.setdefault(row["kind"], []).append(document)
    return rows


class _Writer:
    """Turns rows into token ids, and remembers what the model's template has cost them."""

    def __init__(self, source: TextSource, tokenizer: Any) -> None:
        self.opening = opening_tokens(tokenizer)
        self._source = source
        self._tokenizer = tokenizer
        self._template = Template(tokenizer, GENERAL) if tokenizer.chat_template else None
        self._longest_preamble = source.choice.seq_len // 2
        self._has_refused = False
        self._own_preamble = 0

    def tokens(self, row: Document) -> Sample:
        """Return a row's token ids without the opening, which a sample has only once."""
        if isinstance(row, str):
            return written_tokens(f"{row}\n\n", self._tokenizer)
        if self._template is None:
            return self.tokens(_as_plain_text(row))
        chat = richest_form(row, self._template)
        if chat is None:
            self._has_refused = True
            return self.tokens(_as_plain_text(row))

        ids = written_tokens(self._template.write(chat), self._tokenizer)
        preamble = len(written_tokens(self._template.preamble(chat), self._tokenizer))
        if preamble > self._longest_preamble:
            if not row.tools and row.messages[0]["role"] == "user":
                self._own_preamble = preamble
            # Left whole, it would make all chats alike. Its end has the tools, and opens the user's turn.
            start = self._longest_preamble // 4
            del ids[start : start + preamble - self._longest_preamble]
        if ids[: len(self.opening)] == self.opening:
            return ids[len(self.opening) :]
        return ids

    def warnings(self) -> list[str]:
        """Return what the template has cost the rows so far."""
        source = self._source
        warnings = []
        if self._has_refused:
            warnings.append(
                f"{GENERAL}: The model's chat template refuses chats or leaves out their turns, so they were fed as "
                f"plain text. To use the template, set {source.key} to chats that this model can be served with."
            )
        if self._own_preamble:
            warnings.append(
                f"{GENERAL}: The model's chat template writes {self._own_preamble:,} tokens before the user's first "
                f"words, so they were cut to half of a sample. To keep them, raise recipe.{source.purpose}.seq_len "
                f"from {source.choice.seq_len} to {2 * self._own_preamble}."
            )
        return warnings


class _Supply:
    """The unused text of one kind. A row is tokenized when its turn comes."""

    def __init__(self, kind: str, rows: list[Document], writer: _Writer) -> None:
        self.kind = kind
        self._writer = writer
        self._size = len(rows)
        self._taken = 0
        # A model is served texts from their start, so the ends that were cut off come last.
        self._rows = deque(rows)
        self._outside: Sample = []

    def turn(self) -> tuple[float, int, str]:
        """Return a key that sorts first the kind that is furthest behind its share, or else the largest."""
        return self._taken / self._size, -self._size, self.kind

    def take(self, count: int) -> Sample:
        """Return the next `count` token ids, or all that are left."""
        ids: Sample = []
        while len(ids) < count and self._rows:
            ids += self._writer.tokens(self._rows.popleft())
        self._outside += ids[count:]
        del ids[count:]
        missing = count - len(ids)
        ids += self._outside[:missing]
        del self._outside[:missing]
        self._taken += len(ids)
        return ids


def richest_form(chat: Conversation, template: Template) -> Conversation | None:
    """Return the chat with as few changes as let the template write all of it, or None if no form does."""
    for with_tools in (chat, _with_calls_in_words(chat), _with_tools_in_words(chat)):
        for form in (with_tools, _without_system_role(with_tools)):
            with suppress(RunError):
                if not template.ignored(form):
                    return form
    return None


def _as_plain_text(chat: Conversation) -> str:
    """Return the chat as a transcript, in which each turn starts with its role."""
    messages = _with_tools_in_words(chat).messages
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def _with_calls_in_words(chat: Conversation) -> Conversation:
    """Each tool call becomes JSON in the assistant's own words."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join(calls)}
        messages.append(message)
    return Conversation(messages, chat.tools)


def _with_tools_in_words(chat: Conversation) -> Conversation:
    """Besides the calls, the tools become JSON in the system prompt, and their replies the user's words."""
    if not chat.tools:
        return chat
    instructions = []
    turns = []
    for message in _with_calls_in_words(chat).messages:
        if message["role"] == "system":
            instructions.append(message["content"])
        elif message["role"] == "tool":
            turns.append({"role": "user", "content": message["content"]})
        else:
            turns.append(message)
    instructions.append("You can call these functions:")
    instructions += [json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools]
    return Conversation([{"role": "system", "content": "\n".join(instructions)}, *turns])


def _without_system_role(chat: Conversation) -> Conversation:
    """The system prompt becomes the start of the user's first message."""
    if chat.messages[0]["role"] != "system":
        return chat
    system, user, *rest = chat.messages
    first = {"role": "user", "content": f"{system['content']}\n\n{user['content']}"}
    return Conversation([first, *rest], chat.tools)
