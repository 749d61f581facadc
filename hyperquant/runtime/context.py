"""What the stages of a job share: the source, its tokenizer, and the devices."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.private import GENERAL, SELF
from hyperquant.core.progress import Progress
from hyperquant.core.store import Store
from hyperquant.model.identity import Manifest, cache_key
from hyperquant.model.locate import with_weights
from hyperquant.planning.plan import Plan
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.devices import choose_devices, free_gpu_memory, unused_gpu_warning
from hyperquant.runtime.sampling import RunSource, sample_text
from hyperquant.runtime.source_check import check_architecture, check_source, warn_of_zeros
from hyperquant.runtime.stream import ActivationPeak
from hyperquant.runtime.workers import ALONE, Workers
from hyperquant.text import general
from hyperquant.text.openers import MOST_OPENERS, openers
from hyperquant.text.sources import Corpus, text_source
from hyperquant.text.tokens import Sample, Text, held_out, require_round_trip, template_warnings, tokenize

_CONTEXT_OF_A_TOKENIZER = 64


class JobContext(ExitStack):
    """Checks the source's architecture. Leaving it frees the devices, and ends any program that it has started.

    `scratch` is a folder for work files. `run_source` is used only for a source that is one file.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        scratch: Path,
        run_source: RunSource,
        workers: Workers = ALONE,
        gpu_number: int = 0,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.workers = workers
        self.progress = progress
        self.scratch = scratch
        self._run_source = run_source
        self.callback(free_gpu_memory)
        self.devices = choose_devices(plan.recipe.device)
        self.peak = ActivationPeak()
        self._tokenizer = None
        self.source_is_checked = not workers.is_first
        if self.devices.first.type == "cuda":
            if not workers.is_first:
                self.devices = choose_devices(f"cuda:{gpu_number}")
            # NCCL and parts of Quark use the current GPU, whichever one holds their tensors.
            self.enter_context(torch.cuda.device(self.devices.first))
            # cuDNN's attention compiles anew for each length, and so for each generated token (pytorch#155958).
            self.enter_context(
                sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
            )
        if not workers.is_first:
            # The first worker has fetched the source, and checks it.
            return
        warning = unused_gpu_warning(plan.recipe.device)
        if warning:
            progress.warn(warning)
        if plan.can_run and not plan.source.file_format:
            with progress.stage("Checking the source's architecture"):
                self._tokenizer = check_architecture(plan, progress)

    def fetch_source(self) -> None:
        """Downloads the source's weights, if they are not on this machine."""
        if self.plan.source.folder is None:
            with self.progress.stage("Fetching the model"):
                self.plan = replace(self.plan, source=with_weights(self.plan.source))

    @cached_property
    def manifest(self) -> Manifest:
        """The checksums of the source's files, as this job has read them. The source must have been fetched."""
        return self.enter_context(Manifest(self.plan.source))

    @cached_property
    def store(self) -> Store:
        """The job's state. Only the first worker may use it."""
        files = [[part.revision, part.weight_files] for part in self.plan.source.parts]
        return Store(self.scratch, [files, self.devices.name, cache.versions()], self.progress.say)

    def check_whole_source(self) -> None:
        """Checks the source's values, for work that uses them outside the one pass. Only the first call does so."""
        if self.source_is_checked:
            return
        self.source_is_checked = True
        self.fetch_source()
        self.manifest.whole()
        if not self.plan.source.file_format:
            with self.progress.stage("Checking the source's values"):
                warn_of_zeros(check_source(self.plan, self.devices.first), self.progress)

    def key_for(self, *settings: Any) -> list[Any]:
        """The cache's key for what is computed from the source on this device, with these settings."""
        return [cache_key(self.plan.source), self.devices.name, cache.versions(), *settings]

    @property
    def tokenizer(self) -> Any:
        """The source's. For a source that is one file, its program is started at the first use."""
        if self._tokenizer is None:
            self.progress.current_stage = "Loading the tokenizer"
            self._tokenizer = self.enter_context(self._run_source(self.plan, _CONTEXT_OF_A_TOKENIZER, False))
        return self._tokenizer

    def openers(self, samples: list[Sample], most: int = MOST_OPENERS) -> list[int]:
        """The first tokens on which attention sinks are tried or calibrated, beside those of these samples."""
        # Mamba and linear attention pad each sequence to a whole chunk, so one token costs as much as hundreds.
        has_mixer = any(layer.role == "mixer" for layer in self.plan.anatomy.layers)
        return openers(samples, self.tokenizer, 1 if has_mixer else most)

    def text(self, corpus: Corpus | None, calibrated: Text | None = None) -> Text:
        """The token ids of a corpus's samples, without those that were `calibrated` on. The source writes `self`."""
        if corpus is None:
            return Text()
        source = corpus.source
        require_round_trip(corpus, self.tokenizer)
        if source.name == SELF:
            self.check_whole_source()
            with fast_cpu_linear():
                samples = sample_text(source, self.plan, self.tokenizer, self.devices, self.progress, self._run_source)
            free_gpu_memory()
            return Text.numbered(samples)

        calibration = text_source(self.plan.recipe, "calibration")
        if source.name == GENERAL:
            mixture = general.mix(source, self.tokenizer)
            text, warnings = Text.numbered(mixture.samples, kinds=mixture.kinds), mixture.warnings
        else:
            warnings = [*corpus.warnings, *template_warnings(corpus, self.tokenizer)]
            if calibrated and calibration:
                text = held_out(corpus, self.tokenizer, calibrated, calibration)
            else:
                text = tokenize(corpus, self.tokenizer)
            wanted = source.choice.samples
            if len(text) < wanted:
                warnings.append(f"{source.name} gives only {len(text)} of the {wanted} {source.purpose} samples.")
        self._require_known_tokens(source.name, text.samples)
        for warning in warnings:
            self.progress.warn(warning)
        return text

    def _require_known_tokens(self, text_name: str, samples: list[Sample]) -> None:
        rows = self.plan.source.tensors[str(self.plan.anatomy.embedding)].shape[0]
        for sample in samples:
            if max(sample) >= rows:
                token = self.tokenizer.decode([max(sample)])
                message = f"It holds the token {token!r}, which the tokenizer has but the model's embedding lacks."
                raise RequestError(Problem(text_name, message, "Resize the embedding, or use the original tokenizer."))
