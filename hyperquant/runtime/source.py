"""What the stages of a job share: the fetched source, its tokenizer, and the devices."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hyperquant.core.progress import Progress
from hyperquant.formats.gguf.source import served_model
from hyperquant.model.locate import with_weights
from hyperquant.planning.plan import Plan
from hyperquant.runtime.devices import choose_devices, fast_cpu_linear, free_gpu_memory
from hyperquant.runtime.loading import read_tokenizer
from hyperquant.runtime.sampling import sample_text
from hyperquant.text.sources import SELF, Corpus
from hyperquant.text.tokens import Sample, tokenize


class Workbench(ExitStack):
    def __init__(self, plan: Plan, progress: Progress, scratch: Path) -> None:
        super().__init__()
        self.progress, self.scratch = progress, scratch
        self.prepared: set[Path] = set()
        """The files in `scratch` that this job has made, and that serve all of a search's trials."""
        self.callback(free_gpu_memory)
        self.devices = choose_devices(plan.recipe.device)
        if plan.source.folder is None:
            with progress.stage("Fetching the model"):
                plan = replace(plan, source=with_weights(plan.source))
        self.plan = plan

    @cached_property
    def tokenizer(self) -> Any:
        self.progress.current_stage = "Loading the tokenizer"
        if self.plan.source.is_gguf:
            return self.enter_context(served_model(self.plan.request, Path(self.plan.source.name), 64, generates=False))
        return read_tokenizer(self.plan.source, self.plan.request.trust_remote_code)

    def samples(self, corpus: Corpus | None) -> list[Sample]:
        if corpus is None:
            return []
        source = corpus.source
        if source.name == SELF:
            with fast_cpu_linear():
                samples = sample_text(source, self.plan, self.tokenizer, self.devices, self.progress)
            free_gpu_memory()
            return samples
        samples = tokenize(corpus, self.tokenizer)
        if len(samples) < (wanted := source.choice.samples):
            self.progress.warn(f"{source.name} gives only {len(samples)} of the {wanted} {source.purpose} samples.")
        return samples
