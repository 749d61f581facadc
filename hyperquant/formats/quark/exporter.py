"""Quark's own format, which vLLM and SGLang read."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hyperquant.config import catalog
from hyperquant.core.errors import Problem
from hyperquant.formats.base import Format, Step
from hyperquant.formats.quark.verify import Contents, Verification, verify
from hyperquant.model.folder import read_folder, survey
from hyperquant.quantize.executor import Executor, quantize
from hyperquant.text.tokens import Sample


class Safetensors(Format):
    executor = Executor

    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        quantize(self.plan, batches, self.bench.devices, folder, self.bench.progress, self.executor)

    def verify(self, folder: Path) -> Verification:
        export, damage = survey(folder)
        contents = Contents(export, self.plan.source, is_ours=True)
        verification = verify(contents)
        planned = {layer.name: catalog.schemes()[name] for layer, name in self.plan.selection.schemes.items()}
        written = {layer.name: layer.scheme for layer in contents.quantized}
        departures = [
            Problem(name, "It was not quantized as the recipe asks.", "Please report this.")
            for name in sorted(planned.keys() | written.keys())
            if planned.get(name) != written.get(name)
        ]
        return Verification((*damage, *verification.faults, *departures), verification.layer_errors)

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        return self.reload(read_folder(folder)).logits(samples, step)
