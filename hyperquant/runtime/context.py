"""What the stages of a job share: the fetched source, its tokenizer, and the devices."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hyperquant.core.progress import Progress
from hyperquant.model.locate import with_weights
from hyperquant.planning.plan import Plan
from hyperquant.runtime.devices import choose_devices, fast_cpu_linear, free_gpu_memory
from hyperquant.runtime.loading import read_tokenizer
from hyperquant.runtime.sampling import RunSource, TextSampler
from hyperquant.text.sources import SELF, Corpus
from hyperquant.text.tokens import Sample, tokenize

_CONTEXT_OF_A_TOKENIZER = 64


class JobContext(ExitStack):
    """Fetches the plan's source. Leaving it frees the devices, and ends any program that it has started.

    `scratch` is a folder for work files. `run_source` is used only for a source that is one file.
    """

    def __init__(self, plan: Plan, progress: Progress, scratch: Path, run_source: RunSource) -> None:
        super().__init__()
        self.progress = progress
        self.scratch = scratch
        self.prepared: set[Path] = set()
        """The files in `scratch` that this job has made, and that serve all of a search's trials."""
        self._run_source = run_source
        self.callback(free_gpu_memory)
        self.devices = choose_devices(plan.recipe.device)
        if plan.source.folder is None:
            with progress.stage("Fetching the model"):
                plan = replace(plan, source=with_weights(plan.source))
        self.plan = plan

    @cached_property
    def tokenizer(self) -> Any:
        self.progress.current_stage = "Loading the tokenizer"
        if self.plan.source.file_format:
            return self.enter_context(self._run_source(self.plan, _CONTEXT_OF_A_TOKENIZER, False))
        return read_tokenizer(self.plan.source, self.plan.request.trust_remote_code)

    def samples(self, corpus: Corpus | None) -> list[Sample]:
        """The token ids of a corpus's samples. For `self`, the source model writes them."""
        if corpus is None:
            return []
        source = corpus.source
        if source.name == SELF:
            sampler = TextSampler(self.plan, self.tokenizer, self.devices, self.progress, self._run_source)
            with fast_cpu_linear():
                samples = sampler.sample(source)
            free_gpu_memory()
            return samples
        samples = tokenize(corpus, self.tokenizer)
        wanted = source.choice.samples
        if len(samples) < wanted:
            self.progress.warn(f"{source.name} gives only {len(samples)} of the {wanted} {source.purpose} samples.")
        return samples
