"""The half of a format that handles weights: writing a quantized model, and running it beside its source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hyperquant.core.errors import first_line
from hyperquant.formats.findings import Verification
from hyperquant.model.folder import read_folder
from hyperquant.planning.evaluation import POSITIONS_AT_ONCE
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reload import Decoder, Prediction, Reloaded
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


class Predictions(NamedTuple):
    """Both models on the held-out text."""

    source: Prediction
    export: Prediction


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


class StreamedPair(ModelPair):
    """A pair whose quantized model is in safetensors, and runs in its source's skeleton, a block at a time."""

    _predictions: Predictions | None = None
    """Both models' predictions, if they were made while the export was written."""

    @abstractmethod
    def reload(self, folder: Path) -> Reloaded:
        """The quantized model in this folder, with its decoder."""

    def both_outputs(self, folder: Path, samples: list[Sample], step: Step) -> tuple[Outputs, Outputs]:
        predictions, self._predictions = self._predictions, None
        if predictions is None:
            source = Reloaded.of(self.plan.source, Decoder(), self.plan, self.context)
            openers = self.context.openers(samples)
            of_source = source.predict(samples, step, self.context.key_for(samples), openers)
            predictions = Predictions(of_source, self.reload(folder).predict(samples, step, openers=openers))

        of_source, of_export = predictions
        drafts: list[list[torch.Tensor] | None] = [None, None]
        try:
            if self.plan.anatomy.draft:
                # A model that ran in the pass was handed its tensors, and knows of no files.
                export = of_export.model.checkpoint if of_export.model.checkpoint.folder else read_folder(folder)
                drafts = [of_source.draft_choices(self.plan.source), of_export.draft_choices(export)]
        except Exception as error:  # transformers' code for the head must not cost the model's own figures.
            self.context.progress.warn(f"The draft head's agreement was not measured: {first_line(error)}.")
        source_logits, export_logits = (each.logits(POSITIONS_AT_ONCE) for each in predictions)
        return Outputs(source_logits, drafts[0], of_source.trace), Outputs(export_logits, drafts[1], of_export.trace)

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        return self.reload(folder).logits(samples, step)

    def jittered_logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        export = self.reload(folder)
        export.skeleton.model.get_input_embeddings().register_forward_hook(_jitter)
        return export.logits(samples, step)

    def whole_model(self, folder: Path) -> Any:
        return self.reload(folder).whole(self.context.devices)


def _jitter(_module: Any, _args: Any, values: torch.Tensor) -> torch.Tensor:
    """Moves each value by up to one step of BF16, as another order of a sum would."""
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)).to(values.device)
    return (values * (1 + (draws - 0.5) * torch.finfo(torch.bfloat16).eps)).to(values.dtype)
