"""Finds the tokens of a sample that the chat template wrote, and that a served model is never asked to predict."""

from contextlib import suppress
from typing import Any

from hyperquant.core.errors import RunError
from hyperquant.text.messages import Conversation
from hyperquant.text.template import Template
from hyperquant.text.tokens import Sample, written_tokens

_MARK = "hq0content"
# A longer piece of the template is known by any run of this many of its tokens, since samples are cut.
_TOKENS_IN_A_RUN = 6
_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": _MARK, "parameters": {"type": "object", "properties": {}}},
}


def written_by_template(samples: list[Sample], tokenizer: Any) -> list[list[bool]]:
    """Return, for each token of each sample, whether it is in a turn's marks or in the template's own system prompt."""
    runs = _runs_of_the_template(tokenizer)
    lengths = {len(run) for run in runs}
    flags = []
    for sample in samples:
        is_written = [False] * len(sample)
        for length in lengths:
            for start in range(len(sample) - length + 1):
                if tuple(sample[start : start + length]) in runs:
                    is_written[start : start + length] = [True] * length
        flags.append(is_written)
    return flags


def _runs_of_the_template(tokenizer: Any) -> set[tuple[int, ...]]:
    runs = set()
    special = set(getattr(tokenizer, "all_special_ids", ()))
    for piece in _pieces_between_messages(tokenizer):
        # A space at the end would be part of the message's first token.
        ids = written_tokens(piece.rstrip(" "), tokenizer)
        # Ordinary text has short pieces too, such as a line break.
        if len(ids) < 3 and special.isdisjoint(ids):
            continue
        length = min(len(ids), _TOKENS_IN_A_RUN)
        for start in range(len(ids) - length + 1):
            runs.add(tuple(ids[start : start + length]))
    return runs


def _pieces_between_messages(tokenizer: Any) -> set[str]:
    if not tokenizer.chat_template:
        return set()
    template = Template(tokenizer, "a probe")
    turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user", "assistant")]
    with_system_prompt = [{"role": "system", "content": _MARK}, *turns]
    pieces = set()
    for conversation in (Conversation(turns), Conversation(with_system_prompt), Conversation(turns, [_TOOL])):
        # What a template refuses is in no sample either.
        with suppress(RunError):
            pieces.update(template.write(conversation).split(_MARK))
    return pieces
