"""What a stage may ask of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hyperquant.formats.quark.verify import Verification
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.plan import Plan
from hyperquant.runtime.reload import Reloaded
from hyperquant.runtime.source import Workbench
from hyperquant.text.tokens import Sample

Step = Callable[[], None]
"""To be called once for each block's share of the work."""


class Format(ABC):
    reloader = Reloaded

    def __init__(self, bench: Workbench, plan: Plan) -> None:
        self.bench, self.plan = bench, plan

    @abstractmethod
    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        """Work that is not part of the export may be kept beside `folder`."""

    @abstractmethod
    def verify(self, folder: Path) -> Verification: ...

    @abstractmethod
    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        """Each sample's, from the export as it is on disk."""

    def source_logits(self, samples: list[Sample], step: Step, cache_key: Any = None) -> Iterator[torch.Tensor]:
        return self.reload(self.plan.source).logits(samples, step, cache_key)

    def as_read(self, folder: Path, samples: list[Sample]) -> list[Sample]:
        """The samples in the tokens that the export can be fed."""
        return samples

    def reload(self, model: Checkpoint) -> Reloaded:
        plan = self.plan
        return self.reloader(model, plan.source, plan.anatomy, self.bench.devices.first, plan.request.trust_remote_code)

    def report_share(self, step: Step, done: int, total: int) -> None:
        """For work that goes sample by sample, and has finished one more."""
        blocks = len(self.plan.anatomy.blocks)
        for _ in range(blocks * done // total - blocks * (done - 1) // total):
            step()
