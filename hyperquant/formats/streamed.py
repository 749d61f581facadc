"""Runs a source and a quantized checkpoint of it in this process, one block at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hyperquant.core.errors import first_line
from hyperquant.formats.exporter import ModelPair, Outputs, Step
from hyperquant.formats.one_pass import Predictions
from hyperquant.model.folder import read_folder
from hyperquant.planning.evaluation import POSITIONS_AT_ONCE
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.text.tokens import Sample


class StreamedPair(ModelPair):
    """A pair whose quantized model is in safetensors, and is loaded into its source's skeleton."""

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
