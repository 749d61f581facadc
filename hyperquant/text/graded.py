"""Finds the tokens of a sample that a served model predicts: those of plain text and, in a chat, of its own replies."""

from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

from hyperquant.core.errors import RunError
from hyperquant.text.messages import Conversation
from hyperquant.text.template import Template
from hyperquant.text.tokens import Sample, passages, written_tokens

_MARK = "hq0content"
_REPLY = "hq0reply"
# A longer piece of the template is known by any run of this many of its tokens, since samples are cut.
_TOKENS_IN_A_RUN = 6
_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": _MARK, "parameters": {"type": "object", "properties": {}}},
}


def predicted_when_served(samples: list[Sample], tokenizer: Any) -> list[list[bool]]:
    """Return, for each token of each sample, whether it is plain text, or in a reply up to the mark that ends that."""
    reply_openings, reply_ends = _around_replies(tokenizer)
    # A plain text may hold these too.
    bounds = {getattr(tokenizer, "bos_token_id", None), getattr(tokenizer, "eos_token_id", None)}
    flags = []
    for sample, in_template in zip(samples, written_by_template(samples, tokenizer), strict=True):
        is_predicted = []
        place = "plain text"
        for position, token in enumerate(sample):
            ends_reply = place == "reply" and token in reply_ends
            if in_template[position] and place == "plain text" and token not in bounds:
                place = "prompt"
            is_predicted.append(ends_reply or (place != "prompt" and not in_template[position]))
            if ends_reply or (place == "reply" and not reply_ends and in_template[position]):
                place = "prompt"
            if any(tuple(sample[max(0, position + 1 - len(run)) : position + 1]) == run for run in reply_openings):
                place = "reply"
        flags.append(is_predicted)
    return flags


def _around_replies(tokenizer: Any) -> tuple[set[tuple[int, ...]], set[int]]:
    """The last tokens that the template writes before a reply, and the special tokens with which it ends one."""
    openings = set()
    ends = set()
    special = {*getattr(tokenizer, "all_special_ids", ()), *getattr(tokenizer, "added_tokens_decoder", ())}
    for written in _probes(tokenizer):
        before_prompts = [written_tokens(piece.rstrip(" "), tokenizer) for piece in written.split(_MARK)[:-1]]
        for before, after in pairwise(written.split(_REPLY)):
            opening = written_tokens(before.rpartition(_MARK)[2].rstrip(" "), tokenizer)
            # The role may be named early in the opening, which then ends as a user's turn does.
            length = _TOKENS_IN_A_RUN
            while length < len(opening) and any(other[-length:] == opening[-length:] for other in before_prompts):
                length += 1
            openings.add(tuple(opening[-length:]))
            ends.update(special.intersection(written_tokens(after.partition(_MARK)[0].lstrip(), tokenizer)[:1]))
    return openings - {()}, ends


def written_by_template(samples: list[Sample], tokenizer: Any) -> list[list[bool]]:
    """Return, for each token of each sample, whether it is in a turn's marks or in the template's own system prompt."""
    runs = _runs_of_the_template(tokenizer)
    lengths = {len(run) for run in runs}
    flags = []
    for sample in samples:
        is_written = [False] * len(sample)
        for length in lengths:
            for start, run in enumerate(passages(sample, length)):
                if run in runs:
                    is_written[start : start + length] = [True] * length
        flags.append(is_written)
    return flags


def _runs_of_the_template(tokenizer: Any) -> set[tuple[int, ...]]:
    runs: set[tuple[int, ...]] = set()
    special = set(getattr(tokenizer, "all_special_ids", ()))
    between_messages = set()
    for written in _probes(tokenizer):
        between_messages.update(written.replace(_REPLY, _MARK).split(_MARK))
    for piece in between_messages:
        # A space at the end would be part of the message's first token.
        ids = written_tokens(piece.rstrip(" "), tokenizer)
        # Ordinary text has short pieces too, such as a line break.
        if len(ids) < 3 and special.isdisjoint(ids):
            continue
        length = min(len(ids), _TOKENS_IN_A_RUN)
        runs.update(passages(ids, length))
    return runs


def _probes(tokenizer: Any) -> list[str]:
    """A few chats as the template writes them, with a mark for each message's content."""
    if not tokenizer.chat_template:
        return []
    template = Template(tokenizer, "a probe")
    turns = [{"role": "user", "content": _MARK}, {"role": "assistant", "content": _REPLY}] * 2
    with_system_prompt = [{"role": "system", "content": _MARK}, *turns]
    written = []
    for conversation in (Conversation(turns), Conversation(with_system_prompt), Conversation(turns, [_TOOL])):
        # What a template refuses is in no sample either.
        with suppress(RunError):
            written.append(template.write(conversation))
    return written


def graded_tokens(samples: list[Sample], tokenizer: Any) -> list[list[bool]]:
    """Return the tokens to grade: those predicted when served or, if there are none, all but the template's."""
    predicted = predicted_when_served(samples, tokenizer)
    if has_any(predicted):
        return predicted
    return [[not flag for flag in flags] for flags in written_by_template(samples, tokenizer)]


def after_the_first(flags: list[list[bool]]) -> list[bool]:
    """Return all samples' flags in one list, leaving out each sample's first token, which nothing predicts."""
    return list(chain.from_iterable(of_sample[1:] for of_sample in flags))


def has_any(flags: list[list[bool]]) -> bool:
    """Return whether any token is flagged but a sample's first."""
    return any(after_the_first(flags))
