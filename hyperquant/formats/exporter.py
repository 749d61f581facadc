"""The half of a format that handles weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hyperquant.formats.findings import Verification
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.runtime.trace import Trace
from hyperquant.text.tokens import Sample

Step = Callable[[], None]
"""To be called once for each block's share of the work."""


class Outputs(NamedTuple):
    """What one model gives for each sample."""

    logits: Iterator[torch.Tensor]
    """A long sample's may come in several runs of positions."""
    drafts: list[torch.Tensor] | None = None
    """Its draft head's choices, as `Prediction.draft_choices` gives them, if it has a head that can be run."""
    trace: Trace | None = None
    """A model that runs in an engine of its own shows none."""


class ModelPair(ABC):
    """Runs a plan's source, and a quantized model of it. The evaluator needs no more than this."""

    def __init__(self, context: JobContext, plan: Plan) -> None:
        self.context = context
        self.plan = plan

    @abstractmethod
    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        """Each sample's, from the export as it is on disk."""

    def source_logits(self, samples: list[Sample], step: Step, cache_key: Any = None) -> Iterator[torch.Tensor]:
        """Each sample's, from the source. With a key, they may come from the cache."""
        source = Reloaded.of(self.plan.source, Decoder(), self.plan, self.context)
        return source.logits(samples, step, cache_key)

    def both_outputs(self, folder: Path, samples: list[Sample], step: Step) -> tuple[Outputs, Outputs]:
        """What the source and the export give for the samples."""
        of_source = self.source_logits(samples, step, self.context.key_for(samples))
        return Outputs(of_source), Outputs(self.logits(folder, samples, step))

    def jittered_logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor] | None:
        """The export's, once the last bits of its input are moved, or None if its own engine does not allow that."""
        return None

    def whole_model(self, folder: Path) -> Any:
        """The export as a transformers model, for lm-eval. A format without this `lacks` evaluation.tasks."""
        raise NotImplementedError

    def as_read(self, folder: Path, samples: list[Sample]) -> list[Sample]:
        """The samples in the tokens that the export can be fed."""
        return samples


class Exporter(ModelPair):
    """Writes and verifies the export of one plan, besides running it."""

    can_verify_later = False
    """Whether `verify` needs nothing that only the job that wrote the export has."""

    @abstractmethod
    def write(self, batches: list[list[Sample]], folder: Path, held_out: Sequence[Sample] = ()) -> None:
        """Writes the export, calibrated on `batches`. Work that is no part of it may be kept beside `folder`.

        `both_outputs` will be asked about the samples in `held_out`, which a format may run as it writes.
        """

    @abstractmethod
    def verify(self, folder: Path) -> Verification:
        """Compares what is in `folder` with the plan and the source."""

    def report_share(self, step: Step, done: int, total: int) -> None:
        """Calls `step` as often as is due, for work that goes sample by sample and has finished one more."""
        blocks = len(self.plan.anatomy.blocks)
        for _ in range(blocks * done // total - blocks * (done - 1) // total):
            step()
