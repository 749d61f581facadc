"""The text source `self`: seeded samples from the source model, which need no download."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from hyperquant.core import cache
from hyperquant.core.conf import read_conf
from hyperquant.core.progress import Progress
from hyperquant.model.identity import cache_key
from hyperquant.planning.plan import Plan
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.loading import load_whole
from hyperquant.text.sources import TextSource
from hyperquant.text.tokens import Sample, chat_tokens, opening_tokens

_BATCH = 32

RunSource = Callable[[Plan, int, bool], AbstractContextManager[Any]]
"""Starts a source that is one file, given the plan, a context length, and whether it is to generate text.

What it yields is the model's tokenizer, and also has a method `sample(openings, length, seed, step)`.
"""


def sample_text(
    source: TextSource, plan: Plan, tokenizer: Any, devices: Devices, progress: Progress, run_source: RunSource
) -> list[Sample]:
    """Has the plan's model write as many samples, of such a length, as the text source asks for. They are cached."""
    length = source.choice.seq_len
    randomness = random.Random(f"{source.purpose} {source.choice.seed}")
    openings = [_opening(number, source, tokenizer, randomness) for number in range(source.choice.samples)]
    seed = randomness.getrandbits(63)
    stage = f"Sampling {source.purpose} text"

    def generate() -> list[Sample]:
        if plan.source.file_format:
            with progress.stage(stage, len(openings)) as step, run_source(plan, length, True) as program:
                return list(program.sample(openings, length, seed, step))

        batches = [openings[start : start + _BATCH] for start in range(0, len(openings), _BATCH)]
        samples = []
        with progress.stage(stage, len(batches) * (length - 1), "sampling") as step:
            # On a CPU, only the eager experts go through the fast matrix product.
            options = {"experts_implementation": "eager"} if devices.first.type == "cpu" else {}
            model = load_whole(plan.source, devices, plan.request.trust_remote_code, progress.warn, **options)
            # The model's own settings would stop at its end token, or bend the distribution.
            model.generation_config = transformers.GenerationConfig()
            generator = torch.Generator().manual_seed(seed)
            for batch in batches:
                samples += _Chooser(batch, len(tokenizer), generator, step).generate(model, length)
        return samples

    return cache.cached("text", [cache_key(plan.source), openings, seed, length, devices.name], generate)


def _opening(number: int, source: TextSource, tokenizer: Any, randomness: random.Random) -> Sample:
    """Every other sample is a chat, since a served model mostly sees its template; the rest start at random."""
    prompts = read_conf("prompts")[source.purpose]
    if tokenizer.chat_template and number % 2:
        chat = [{"role": "user", "content": prompts[number // 2 % len(prompts)]}]
        ids = chat_tokens(chat, tokenizer, open_reply=True)
        if len(ids) <= source.choice.seq_len // 2:
            return ids
    special = set(tokenizer.all_special_ids)
    # Tokenizers number their common pieces first.
    common = [token for token in range(min(tokenizer.vocab_size, 8000)) if token not in special]
    return [*opening_tokens(tokenizer), randomness.choice(common)]


class _Chooser(transformers.LogitsProcessor):
    """Spells out each opening and then samples, so that openings of any length share a batch unpadded."""

    def __init__(
        self, openings: list[Sample], vocabulary: int, generator: torch.Generator, step: Callable[[], None]
    ) -> None:
        self._openings = openings
        self._vocabulary = vocabulary
        self._generator = generator
        self._step = step

    def generate(self, model: Any, length: int) -> list[Sample]:
        first = torch.tensor([opening[:1] for opening in self._openings], device=model.device)
        ids = model.generate(
            first,
            attention_mask=torch.ones_like(first),
            max_length=length,
            logits_processor=[self],
            do_sample=False,
        )
        return list(ids.tolist())

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        position = input_ids.shape[1]
        cumulative = scores[:, : self._vocabulary].softmax(-1).cumsum(-1)
        draw = torch.rand(len(scores), 1, generator=self._generator).to(scores.device) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, draw)
        for row, opening in enumerate(self._openings):
            if position < len(opening):
                chosen[row] = opening[position]
        self._step()
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)
