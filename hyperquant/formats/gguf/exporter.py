"""GGUF, made and run by llama.cpp's own programs."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.files import flush
from hyperquant.formats.base import Format, Step
from hyperquant.formats.gguf.llamacpp import LlamaCpp
from hyperquant.formats.gguf.verify import check_tensors
from hyperquant.formats.quark.verify import Verification
from hyperquant.formats.shards import copy_files
from hyperquant.jobs.folder import servable
from hyperquant.model.checkpoint import states_terms
from hyperquant.planning.plan import Plan
from hyperquant.quantize.journal import Journal
from hyperquant.runtime.source import Workbench
from hyperquant.text.tokens import Sample, chat_tokens

_SOURCE, _IMPORTANCE = "source.gguf", "importance.gguf"
_SHORTEST_CONTEXT = 8


class Gguf(Format):
    def __init__(self, bench: Workbench, plan: Plan) -> None:
        super().__init__(bench, plan)
        self._programs = LlamaCpp(self.plan.request)
        self._texts: dict[tuple[int, ...], str] = {}

    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        plan, programs = self.plan, self._programs
        journal = Journal(plan, batches, f"{self.bench.devices.name} {programs.find('llama-quantize')}", folder)
        finished = (journal.recall(torch.device("cpu")) or {"finished": []})["finished"]
        folder.mkdir(exist_ok=True)

        def once(stage: str, file: Path, make: Callable[[Path], object]) -> None:
            if stage in finished:
                self.bench.progress.say(f"Going on from an earlier run, which finished: {stage}.")
            elif file not in self.bench.prepared:
                with self.bench.progress.stage(stage):
                    make(file)
                    flush(file)
                finished.append(stage)
                journal.save(finished=finished)
            self.bench.prepared.add(file)

        source, importance = self._source_file, self.bench.scratch / _IMPORTANCE if batches else None
        if not plan.source.is_gguf:
            once("Converting to GGUF", source, lambda file: programs.in_16_bits(plan.source, file))
        if importance:
            once("Measuring importance", importance, lambda file: self._measure(source, batches, file))
        name = re.sub(r"[^\w.-]", "_", Path(plan.source.name).name.removesuffix(".gguf"))[:100].lstrip(".")
        kind, overrides = plan.gguf.file_type, plan.gguf.overrides
        export = folder / f"{name}-{kind}.gguf"
        once("Quantizing", export, lambda file: programs.quantize(source, file, kind, importance, overrides))
        copy_files(plan.source, filter(states_terms, plan.source.auxiliary_files), folder)

    def verify(self, folder: Path) -> Verification:
        found = check_tensors(servable(folder), self._source_file, self.plan.gguf.overrides)
        return found if found.faults else Verification(tuple(self._tokenizer_faults(folder)), found.layer_errors)

    def as_read(self, folder: Path, samples: list[Sample]) -> list[Sample]:
        """llama.cpp's programs take text, and sampled tokens are not always those that their text gives."""
        texts = [self.bench.tokenizer.decode(sample, skip_special_tokens=True) for sample in samples]
        read = {tuple(self._programs.tokenize(servable(folder), text)): text for text in texts}
        self._texts |= read
        return [list(tokens) for tokens in read if len(tokens) > 1]

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        return self._predictions(servable(folder), samples, step)

    def source_logits(self, samples: list[Sample], step: Step, cache_key: Any = None) -> Iterator[torch.Tensor]:
        if self.plan.source.is_gguf:
            return self._predictions(Path(self.plan.source.name), samples, step)
        return super().source_logits(samples, step, cache_key)

    def _predictions(self, file: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        for done, sample in enumerate(samples, start=1):
            tokens, logits = self._programs.predict(file, self._texts[tuple(sample)], len(sample))
            if tokens != sample:
                raise RunError(Problem(file.name, "llama.cpp's programs cut one text in two ways.", "Update them."))
            self.report_share(step, done, len(samples))
            yield torch.from_numpy(logits).to(self.bench.devices.first)

    @property
    def _source_file(self) -> Path:
        return Path(self.plan.source.name) if self.plan.source.is_gguf else self.bench.scratch / _SOURCE

    def _measure(self, source: Path, batches: list[list[Sample]], target: Path) -> None:
        samples = [sample for batch in batches for sample in batch]
        text = "\n\n".join(map(self.bench.tokenizer.decode, samples))
        # llama-imatrix wants two whole windows.
        context = min(max(map(len, samples)), len(self._programs.tokenize(source, text, parse_special=True)) // 2)
        if context < _SHORTEST_CONTEXT:
            raise RunError(Problem("recipe.calibration", "The text is too short to learn from.", "Give it more."))
        self._programs.measure_importance(source, text, context, target)

    def _tokenizer_faults(self, folder: Path) -> Iterator[Problem]:
        tokenizer, prompts = self.bench.tokenizer, read_conf("prompts")
        for text in ("\n".join(prompts["calibration"] + prompts["evaluation"]), *prompts["hard_to_tokenize"]):
            if self._programs.tokenize(servable(folder), text) != tokenizer.encode(text):
                message = f"It does not cut this text into the source's tokens: {text[:60]!r}."
                yield Problem("tokenizer", message, "Try a newer llama.cpp, with llamacpp_dir=.")
        if tokenizer.chat_template:
            chat = chat_tokens([{"role": "user", "content": prompts["evaluation"][0]}], tokenizer)
            # llama.cpp may put a BOS first, and a space after each of SentencePiece's special tokens.
            if self._programs.tokenize(servable(folder), tokenizer.decode(chat), True)[-len(chat) :] != chat:
                self.bench.progress.warn("llama.cpp cuts the chat template into other tokens than the source does.")
