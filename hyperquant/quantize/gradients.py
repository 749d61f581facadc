"""The gradient at each block's output, for the algorithms that weigh errors by what they do to the model's predictions.

They come from one pass through the source and back, and wait in the job's store. A search's trials all share them.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import chain, groupby, islice

import torch

from hyperquant.core.cache import digest
from hyperquant.planning.plan import Plan
from hyperquant.quantize.shares import SampleShare
from hyperquant.runtime import backward
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import from_bytes, to_bytes
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample, in_batches

# A small error in a first token costs next to nothing, and a larger one can lose the attention sink and so ruin the
# whole prompt. A gradient shows only the former.
_STRESS_ON_FIRST_TOKENS = 10
# The norms hide a sink's size from the predictions until it is all but lost, so its logarithm is a loss of its own.
_WEIGHT_OF_A_SINKS_SIZE = 5
LONE_TOKEN_SCALE = _STRESS_ON_FIRST_TOKENS * _WEIGHT_OF_A_SINKS_SIZE
"""A sample of one token has no loss on its prediction. Its gradient is this many times that of its sink's log size."""
_SHORT_SAMPLES_AT_ONCE = 16


class OutputGradients:
    """Each block's output gradient for `batches`, whose samples have one length, but for short ones at the end."""

    def __init__(self, plan: Plan, batches: list[list[Sample]], context: JobContext) -> None:
        self._plan = plan
        self._context = context
        self._workers = context.workers
        self._batches = batches
        self._small_batches: list[list[Sample]] = []
        for length, samples in groupby(chain.from_iterable(batches), key=len):
            # The short samples' batches stay as they are when memory runs out, and so do the stored gradients.
            most = _SHORT_SAMPLES_AT_ONCE if self._small_batches else len(batches[0])
            self._small_batches += in_batches(list(samples), max(1, min(most, backward.TOKENS_IN_A_BATCH // length)))

    def after_block(self, index: int) -> list[torch.Tensor]:
        """The gradient at this block's output, for each batch. It must have been measured."""
        gradients = self._recall(index, self._batches)
        if self._plan.guards_sinks:
            for gradient in gradients:
                gradient[:, 0] *= _STRESS_ON_FIRST_TOKENS
        return gradients

    @torch.no_grad()
    def measure(self, first_block: int, outside: Values, values_of_block: Callable[[int], Values]) -> None:
        """Makes sure that the store has the gradients of `first_block` and all later ones."""
        context, workers, count = self._context, self._workers, len(self._plan.anatomy.blocks)
        missing = workers.from_first(
            lambda: [index for index in range(first_block, count) if not context.store.has(_stage(index), self._inputs)]
        )
        if not missing:
            return
        skeleton = Skeleton.of(self._plan, context.devices.first)
        skeleton.load_outside(outside)
        share = SampleShare(self._small_batches, workers, may_cut=True)
        stream = Stream(skeleton, share.batches)
        # The way back starts from the model's end, or from the first gradient that a stopped job has left.
        start = min(missing[-1] + 1, count - 1)

        def load(index: int) -> None:
            skeleton.load_block(index, values_of_block(index))

        with context.progress.stage("Measuring gradients", 2 * start - missing[0]) as step:
            way_back = backward.there_and_back(stream, load, context.scratch, step, start + 1)
            if start in missing:
                gradients = backward.gradients_at_the_end(stream)
                if self._plan.guards_sinks:
                    gradients = [torch.zeros_like(it) if it.shape[1] == 1 else it for it in gradients]
                self._save(start, share.join(gradients))
            else:
                gradients = share.take(self._recall(start, self._small_batches), skeleton.device)
            for index in islice(way_back, start - missing[0]):
                for number, call in enumerate(stream.calls(index)):
                    gradients[number] = backward.gradient_before(skeleton.blocks[index], call, gradients[number])
                if self._plan.guards_sinks:
                    for gradient, hidden in zip(gradients, stream.hidden_states(index), strict=True):
                        gradient[:, 0] += _WEIGHT_OF_A_SINKS_SIZE / count * _gradient_of_log_size(hidden[:, 0])
                self._save(index - 1, share.join(gradients))

    @cached_property
    def _inputs(self) -> str:
        return digest(
            [self._context.manifest.whole(), self._small_batches, self._plan.rotates, self._plan.guards_sinks]
        )

    def _save(self, index: int, gradients: list[torch.Tensor]) -> None:
        if self._workers.is_first:
            whole = torch.cat([gradient.cpu().flatten(0, 1) for gradient in gradients])
            self._context.store.save(_stage(index), self._inputs, to_bytes(whole))

    def _recall(self, index: int, batches: list[list[Sample]]) -> list[torch.Tensor]:
        def read() -> torch.Tensor:
            notes = self._context.store.recall(_stage(index), self._inputs)
            if notes is None:
                raise OSError(f"{_stage(index)} was changed or deleted while the job ran")
            gradient: torch.Tensor = from_bytes(notes)
            return gradient

        parts = self._workers.from_first(read).split([sum(map(len, batch)) for batch in batches])
        return [part.unflatten(0, (len(batch), -1)) for part, batch in zip(parts, batches, strict=True)]


def _gradient_of_log_size(states: torch.Tensor) -> torch.Tensor:
    """The gradient of the logarithm of each state's norm."""
    states = states.float()
    return states / states.square().sum(-1, keepdim=True).clamp(min=1e-12)


def _stage(block: int) -> str:
    return f"the gradient of block {block}"
