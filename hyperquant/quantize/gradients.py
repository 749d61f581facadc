"""The gradient at each block's output, for the algorithms that weigh errors by what they do to the model's predictions.

The text goes forward through the source and leaves each block's input on disk. Then the gradient goes back, and takes
the place of each input. Only one block is in memory, and a job that was stopped goes on from whichever files are sound.
"""

import shutil
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.files import read_checked, write_checked
from hyperquant.planning.plan import Plan
from hyperquant.quantize.shares import SampleShare
from hyperquant.runtime import backward
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample, in_batches


class OutputGradients:
    """Each block's output gradient for `batches` of one length, kept on disk. A search's trials all share them."""

    def __init__(self, plan: Plan, batches: list[list[Sample]], context: JobContext) -> None:
        self._plan = plan
        self._context = context
        self._blocks = len(plan.anatomy.blocks)
        self._batch_sizes = [len(batch) for batch in batches]
        self._samples: list[Sample] = []
        for batch in batches:
            self._samples += batch
        self._workers = context.workers
        self._device = context.devices.first
        size = min(max(self._batch_sizes), backward.TOKENS_IN_A_BATCH // len(self._samples[0]))
        self._small_batch = max(1, size)
        self._share = SampleShare(in_batches(self._samples, self._small_batch), self._workers, may_cut=True)
        key = context.key_for(self._samples, self._small_batch, plan.rotates)
        self._folder = context.scratch / "gradients" / cache.digest(key)

    def after_block(self, index: int) -> list[torch.Tensor]:
        """The gradient at this block's output, for each batch. It must have been measured."""
        return list(self._load(f"gradient-{index}").split(self._batch_sizes))

    @torch.no_grad()
    def measure(self, first_block: int, ends: Values, values_of_block: Callable[[int], Values]) -> None:
        """Makes sure that the gradients of `first_block` and all later ones are on disk."""
        forward, back = self._workers.from_first(partial(self._work_to_do, first_block))
        if not back:
            return
        skeleton = Skeleton.of(self._plan, self._device)
        skeleton.load_ends(ends)
        stream = Stream(skeleton, self._share.batches)

        with self._context.progress.stage("Measuring gradients", len(forward) + len(back)) as step:
            for index in forward:
                self._go_to(stream, index)
                skeleton.load_block(index, values_of_block(index))
                stream.advance(index)
                skeleton.drop_block(index)
                self._save(
                    f"input-{index + 1}", self._share.join(list(zip(stream.outputs, stream.shared, strict=True)))
                )
                step()
            for index in back:
                self._go_to(stream, index + 1)
                gradients = self._share.join(self._gradients_before(index + 1, skeleton, stream, values_of_block))
                if self._workers.is_first:
                    self._save(f"gradient-{index}", torch.cat([gradient.cpu() for gradient in gradients]))
                    (self._folder / f"input-{index + 1}").unlink()
                step()

    def _work_to_do(self, first_block: int) -> tuple[list[int], list[int]]:
        """The blocks to run forward, and then those whose gradients are to be found, each in order."""
        if not self._folder.exists():
            shutil.rmtree(self._folder.parent, ignore_errors=True)
            self._folder.mkdir(parents=True)
        missing = [index for index in range(first_block, self._blocks) if not self._has(f"gradient-{index}")]
        # A block's gradient comes from the input of the block after it.
        return self._blocks_to_run({index + 1 for index in missing}), missing[::-1]

    def _blocks_to_run(self, wanted_inputs: set[int]) -> list[int]:
        """The blocks through which the text must go, in order, for these blocks' inputs to be on disk."""
        to_run = []
        wanted = set(wanted_inputs)
        for index in range(self._blocks, 0, -1):
            if index in wanted and not self._has(f"input-{index}"):
                to_run.append(index - 1)
                wanted.add(index - 1)
        return sorted(to_run)

    def _go_to(self, stream: Stream, block: int) -> None:
        """The first block's input is the embedding, which the stream makes itself."""
        if block > 0:
            mine = self._share.take(self._load(f"input-{block}"), self._device)
            stream.outputs = [output for output, _ in mine]
            stream.shared = [shared for _, shared in mine]

    def _gradients_before(
        self, block: int, skeleton: Skeleton, stream: Stream, values_of_block: Callable[[int], Values]
    ) -> list[torch.Tensor]:
        if block == self._blocks:
            return backward.gradients_at_the_end(stream)
        skeleton.load_block(block, values_of_block(block))
        mine = self._share.take(self._load(f"gradient-{block}").split(self._small_batch), self._device)
        gradients = []
        for call, after in zip(stream.calls(block), mine, strict=True):
            gradients.append(backward.gradient_before(skeleton.blocks[block], call, after))
        skeleton.drop_block(block)
        return gradients

    def _has(self, name: str) -> bool:
        return read_checked(self._folder / name) is not None

    def _save(self, name: str, content: Any) -> None:
        if self._workers.is_first:
            buffer = BytesIO()
            torch.save(content, buffer)
            write_checked(self._folder / name, buffer.getvalue())

    def _load(self, name: str) -> Any:
        def read() -> Any:
            data = read_checked(self._folder / name)
            if data is None:
                raise OSError(f"{self._folder / name} was changed or deleted while the job ran")
            return torch.load(BytesIO(data), "cpu", weights_only=True)

        return self._workers.from_first(read)
