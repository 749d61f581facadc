"""The text source `self`: seeded samples from the source model, which need no download."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from hyperquant.core import cache
from hyperquant.core.conf import read_conf
from hyperquant.core.progress import Progress
from hyperquant.model.checkpoint import Checkpoint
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


@dataclass(frozen=True)
class TextSampler:
    """Has the plan's source write text. The samples are cached."""

    plan: Plan
    tokenizer: Any
    devices: Devices
    progress: Progress
    run_source: RunSource

    def sample(self, source: TextSource) -> list[Sample]:
        """As many samples, of such a length, as the text source asks for."""
        choice = source.choice
        randomness = random.Random(f"{source.purpose} {choice.seed}")
        openings = [_opening(number, source, self.tokenizer, randomness) for number in range(choice.samples)]
        seed = randomness.getrandbits(63)
        generate = self._with_transformers
        if self.plan.source.file_format:
            generate = self._with_its_own_program
        key = [cache_key(self.plan.source), openings, seed, choice.seq_len, self.devices.name]
        stage = f"Sampling {source.purpose} text"
        return cache.cached("text", key, partial(generate, stage, openings, choice.seq_len, seed))

    def _with_transformers(self, stage: str, openings: list[Sample], length: int, seed: int) -> list[Sample]:
        starts = range(0, len(openings), _BATCH)
        samples = []
        with self.progress.stage(stage, len(starts) * (length - 1), "sampling") as step:
            model = _load(self.plan.source, self.devices, self.plan.request.trust_remote_code, self.progress.warn)
            generator = torch.Generator().manual_seed(seed)
            for start in starts:
                chooser = _Chooser(openings[start : start + _BATCH], len(self.tokenizer), generator, step)
                samples += chooser.generate(model, length)
        return samples

    def _with_its_own_program(self, stage: str, openings: list[Sample], length: int, seed: int) -> list[Sample]:
        with self.progress.stage(stage, len(openings)) as step, self.run_source(self.plan, length, True) as model:
            return list(model.sample(openings, length, seed, step))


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


def _load(checkpoint: Checkpoint, devices: Devices, trust: bool, warn: Callable[[str], None]) -> Any:
    # On a CPU, only the eager experts go through the fast matrix product.
    options = {}
    if devices.first.type == "cpu":
        options["experts_implementation"] = "eager"
    model = load_whole(checkpoint, devices, trust, warn, **options)
    # The model's own settings would stop at its end token, or bend the distribution.
    model.generation_config = transformers.GenerationConfig()
    return model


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
