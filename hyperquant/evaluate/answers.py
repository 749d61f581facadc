"""Has a source and its export answer the same prompts, greedily, and compares the form of their answers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers

from hyperquant.core import cache
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.measurements import Answer, AnswerFault, AnswerLength, Answers
from hyperquant.evaluate.intervals import bootstrap, difference_of_shares
from hyperquant.evaluate.runner import Open, Runner
from hyperquant.formats.exporter import ModelPair, Step
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.devices import free_gpu_memory
from hyperquant.serve.server import Server, generate
from hyperquant.text.prompts import KEY, Prompt, read_prompts
from hyperquant.text.thoughts import after_thoughts, starts_thinking
from hyperquant.text.tokens import Sample, passages

# The gate is missed if a whole interval lies above these.
_MOST_ADDED_FAULTS = 0.02
_MOST_LENGTH_RATIO = 1.15

_TOKENS_IN_A_PASSAGE = 8
_FEWEST_TOKENS_IN_A_LOOP = 32
_DRAWS = 2000
_START_OF_JSON = re.compile(r"""\{|\[\s*([\[\]{"'\d-]|true|false|null)""")
_PROMPTS_AT_ONCE = 32
_TOKENS_IN_THE_FIRST_ROUND = 32
_PAIRS_SHOWN = 4
_CHARACTERS_SHOWN = 600


@dataclass(frozen=True)
class Written:
    """What a model wrote for one prompt."""

    text: str
    tokens: int
    has_ended: bool
    """Whether the model ended it, and not the limit on its length."""


class Answerer:
    """Reads the prompts at once, so that a fault in them does not wait until the model is quantized."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._options = options = context.plan.recipe.evaluation
        self._runner = Runner(context, KEY, uses_any_url=not context.plan.request.bench.enabled)
        self._prompts, warnings = read_prompts(options, context.tokenizer)
        for warning in warnings:
            context.progress.warn(warning)
        self._longest_context = context.plan.source.longest_input
        self._require_room_to_answer(self._longest_context)

    def compare(self, models: ModelPair, export: Path) -> Answers:
        """How often each model's answers have each fault, and how long they are."""
        of_source, of_export = self._runner.run(models, export, self._answer_both)
        in_source, in_export = (
            [faults_of(*pair, self._context.tokenizer) for pair in zip(answers, self._prompts, strict=True)]
            for answers in (of_source, of_export)
        )
        if 2 * sum(not answer.has_ended for answer in of_source) > len(of_source):
            self._context.progress.warn(
                "Most of the source's own answers did not end, which hides the export's faults. "
                "Raise recipe.evaluation.answer_tokens."
            )

        # The pairs with most new faults are shown. Answers to the user's own prompts never are.
        shown = []
        if not isinstance(self._options.answers, str):
            added = [sum(now.values()) - sum(before.values()) for before, now in zip(in_source, in_export, strict=True)]
            for number in sorted(range(len(added)), key=lambda number: -added[number])[:_PAIRS_SHOWN]:
                source, exported = (_start_of(answers[number].text) for answers in (of_source, of_export))
                shown.append(Answer(prompt=self._prompts[number].words, source=source, export=exported))
        return Answers(
            prompts=len(self._prompts),
            file=Path(self._options.answers).name if isinstance(self._options.answers, str) else None,
            most_tokens=self._options.answer_tokens,
            backends=(self._runner.backend_of("source"), self._runner.backend_of("export")),
            faults=fault_rows(in_source, in_export),
            length=length_row(of_source, of_export),
            pairs=tuple(shown),
        )

    def _answer_both(self, open_model: Open) -> tuple[list[Written], list[Written]]:
        answer = partial(self._answer_all, open_model)
        # What a running server holds can change without our knowing.
        if self._runner.backend == "server":
            return answer("source"), answer("export")
        batch_size = self._runner.batch_size(on_a_cpu=_PROMPTS_AT_ONCE)
        settings = [self._options.answer_tokens, batch_size, self._runner.settings()]
        key = self._context.key_for([prompt.tokens for prompt in self._prompts], settings)
        of_source = cache.cached("answers", key, lambda: list(map(asdict, answer("source"))))
        return [Written(**fields) for fields in of_source], answer("export")

    def _answer_all(self, open_model: Open, role: str) -> list[Written]:
        """A model that is still thinking at the limit is asked again, with room for its thoughts."""
        free_gpu_memory()
        stage = self._context.progress.stage(f"Having the {role} answer", len(self._prompts), "whole model")
        with stage as step, ExitStack() as cleanup, fast_cpu_linear():
            model = open_model(role, cleanup)
            context = model.context if isinstance(model, Server) else self._longest_context
            self._require_room_to_answer(context)
            prompts = [prompt.tokens for prompt in self._prompts]
            answers = self._answer(model, prompts, self._options.answer_tokens, step)

            decode = self._context.tokenizer.decode
            unended = [at for at, answer in enumerate(answers) if not answer.has_ended]
            thinking = [at for at in unended if starts_thinking(decode(prompts[at]), answers[at].text)]
            room = self._options.answer_tokens + read_conf("thoughts")["most_tokens"]
            if context:
                room = min(room, context - max(map(len, prompts)))
            again = self._answer(model, [prompts[at] for at in thinking], room, lambda: None)
            for at, answer in zip(thinking, again, strict=True):
                answers[at] = answer
            return answers

    def _answer(self, model: Any, prompts: list[Sample], most_tokens: int, step: Step) -> list[Written]:
        if not isinstance(model, Server):
            batch_size = self._runner.batch_size(on_a_cpu=_PROMPTS_AT_ONCE)
            return _generate_here(model, self._context.tokenizer, prompts, most_tokens, batch_size, step)
        answers = []
        with ThreadPoolExecutor(_PROMPTS_AT_ONCE) as pool:
            for fields in pool.map(partial(generate, model, most_tokens=most_tokens), prompts):
                answers.append(Written(*fields))
                step()
        return answers

    def _require_room_to_answer(self, context: int | None) -> None:
        longest = max(len(prompt.tokens) for prompt in self._prompts)
        if context and longest + self._options.answer_tokens > context:
            message = f"The longest prompt has {longest:,} tokens, and with its answer it must fit in {context:,}."
            raise RequestError(Problem(KEY, message, "Lower recipe.evaluation.answer_tokens, or use shorter prompts."))


def _generate_here(
    model: Any, tokenizer: Any, prompts: list[Sample], most_tokens: int, batch_size: int, step: Step
) -> list[Written]:
    """A batch runs until its longest answer ends, so answers are written in rounds, among those that have not ended."""
    # As in an engine, an answer ends at the tokenizer's end token, or at any of those in the generation config.
    declared = model.generation_config.eos_token_id
    ends = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    # The model's other settings, such as a penalty for repeating, would hide loops.
    model.generation_config = transformers.GenerationConfig(eos_token_id=sorted(ends) or None, pad_token_id=0)

    written: list[Sample] = [[] for _ in prompts]
    answers: dict[int, Written] = {}
    unended = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    while unended:
        so_far = len(written[unended[0]])
        count = min(max(so_far, _TOKENS_IN_THE_FIRST_ROUND), most_tokens - so_far)
        for start in range(0, len(unended), batch_size):
            batch = unended[start : start + batch_size]
            rows = _continuations(model, [prompts[number] + written[number] for number in batch], count)
            for number, row in zip(batch, rows, strict=True):
                written[number] += takewhile(lambda token: token not in ends, row)
                has_ended = not ends.isdisjoint(row)
                if has_ended or len(written[number]) == most_tokens:
                    text = tokenizer.decode(written[number])
                    answers[number] = Written(text, len(written[number]) + has_ended, has_ended)
                    step()
        unended = [number for number in unended if number not in answers]
    return [answers[number] for number in range(len(prompts))]


def _continuations(model: Any, rows: list[Sample], count: int) -> list[Sample]:
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[at >= longest - len(row) for at in range(longest)] for row in rows])
    whole = model.generate(ids, attention_mask=mask.to(ids), max_new_tokens=count, do_sample=False)
    return list(whole[:, longest:].tolist())


def _start_of(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"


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
            rows.append(AnswerFault(fault=fault, **counts, interval=interval, missed=interval[0] > _MOST_ADDED_FAULTS))
    return tuple(rows)


def length_row(source: list[Written], export: list[Written]) -> AnswerLength:
    """Returns both models' mean length, with an interval for the export's over the source's."""
    before, after = (numpy.array([max(answer.tokens, 1) for answer in answers]) for answers in (source, export))
    interval = bootstrap(lambda drawn: float(after[drawn].sum() / before[drawn].sum()), len(before), _DRAWS)
    missed = interval is not None and interval[0] > _MOST_LENGTH_RATIO
    return AnswerLength(source=before.mean(), export=after.mean(), interval=interval, missed=missed)
