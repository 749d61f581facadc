"""Has llama.cpp's programs write a GGUF file and run it."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RunError, shorten
from hyperquant.core.files import remove_hidden_files, writing
from hyperquant.formats.exporter import Exporter, Step
from hyperquant.formats.findings import Verification
from hyperquant.formats.gguf.layout import layout_of
from hyperquant.formats.gguf.llamacpp import LlamaCpp
from hyperquant.formats.gguf.verify import check_tensors
from hyperquant.formats.kept_files import copy_files
from hyperquant.model.files import is_for_people
from hyperquant.planning.plan import Plan
from hyperquant.quantize.journal import Journal
from hyperquant.runtime.context import JobContext
from hyperquant.text.tokens import Sample, chat_tokens

_SOURCE = "source.gguf"
_IMPORTANCE = "importance.gguf"
_SHORTEST_CONTEXT = 8


class GgufExporter(Exporter):
    def __init__(self, context: JobContext, plan: Plan) -> None:
        super().__init__(context, plan)
        self._programs = LlamaCpp(plan.request)
        self._layout = layout_of(plan)
        self._texts: dict[tuple[int, ...], str] = {}

    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        plan = self.plan
        journal = Journal(plan, batches, f"{self.context.devices.name} {self._programs.find('llama-quantize')}", folder)
        state = journal.recall(torch.device("cpu"), self.context.progress) or {"finished": []}
        folder.mkdir(exist_ok=True)

        def make_once(file: Path, stage: str, make: Callable[[Path], None]) -> None:
            if file.name in state["finished"]:
                self.context.progress.say(f"Going on from an earlier run, which finished: {stage}.")
            elif file not in self.context.prepared:
                with self.context.progress.stage(stage), writing(file) as partial_file:
                    make(partial_file)
                state["finished"].append(file.name)
                journal.save([file], finished=state["finished"])
            self.context.prepared.add(file)

        if not plan.source.file_format:
            make_once(self._source_file, "Converting to GGUF", partial(self._programs.convert, plan.source))
        importance = None
        if batches:
            importance = self.context.scratch / _IMPORTANCE
            make_once(importance, "Measuring importance", partial(self._measure_importance, batches))
        make_once(folder / self._file_name(), "Quantizing", partial(self._quantize, importance))
        copy_files(plan.source, filter(is_for_people, plan.source.auxiliary_files), folder)
        remove_hidden_files(folder)

    def verify(self, folder: Path) -> Verification:
        found = check_tensors(_file_in(folder), self._source_file, self._layout.overrides)
        if found.faults:
            return found
        return Verification(tuple(self._tokenizer_faults(folder)), found.layer_errors)

    def as_read(self, folder: Path, samples: list[Sample]) -> list[Sample]:
        """llama.cpp's programs take text, and sampled tokens are not always those that their text gives."""
        read = {}
        for sample in samples:
            text = self.context.tokenizer.decode(sample, skip_special_tokens=True)
            read[tuple(self._programs.tokenize(_file_in(folder), text))] = text
        self._texts |= read
        return [list(tokens) for tokens in read if len(tokens) > 1]

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        return self._predictions(_file_in(folder), samples, step)

    def source_logits(self, samples: list[Sample], step: Step, cache_key: Any = None) -> Iterator[torch.Tensor]:
        if self.plan.source.file_format:
            return self._predictions(Path(self.plan.source.name), samples, step)
        return super().source_logits(samples, step, cache_key)

    def _predictions(self, file: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        for done, sample in enumerate(samples, start=1):
            tokens, logits = self._programs.predict(file, self._texts[tuple(sample)], len(sample))
            if tokens != sample:
                raise RunError(Problem(file.name, "llama.cpp's programs cut one text in two ways.", "Update them."))
            self.report_share(step, done, len(samples))
            yield torch.from_numpy(logits).to(self.context.devices.first)

    @property
    def _source_file(self) -> Path:
        if self.plan.source.file_format:
            return Path(self.plan.source.name)
        return self.context.scratch / _SOURCE

    def _file_name(self) -> str:
        model = Path(self.plan.source.name).name.removesuffix(".gguf")
        safe = re.sub(r"[^\w.-]", "_", model)[:100].lstrip(".")
        return f"{safe}-{self._layout.file_type}.gguf"

    def _quantize(self, importance: Path | None, target: Path) -> None:
        self._programs.quantize(self._source_file, target, self._layout.file_type, importance, self._layout.overrides)

    def _measure_importance(self, batches: list[list[Sample]], target: Path) -> None:
        source = self._source_file
        samples = []
        for batch in batches:
            samples += batch
        text = "\n\n".join(map(self.context.tokenizer.decode, samples))
        # llama-imatrix wants two whole windows.
        context = min(max(map(len, samples)), len(self._programs.tokenize(source, text, parse_special=True)) // 2)
        if context < _SHORTEST_CONTEXT:
            raise RunError(Problem("recipe.calibration", "The text is too short to learn from.", "Give it more."))
        self._programs.measure_importance(source, text, context, target)

    def _tokenizer_faults(self, folder: Path) -> Iterator[Problem]:
        tokenizer, prompts = self.context.tokenizer, read_conf("prompts")
        for text in ("\n".join(prompts["calibration"] + prompts["evaluation"]), *prompts["hard_to_tokenize"]):
            if self._programs.tokenize(_file_in(folder), text) != tokenizer.encode(text):
                message = f"It does not cut this text into the source's tokens: {shorten(text, 60)!r}."
                yield Problem("tokenizer", message, "Try a newer llama.cpp, with llamacpp_dir=.")
        if tokenizer.chat_template:
            chat = chat_tokens([{"role": "user", "content": prompts["evaluation"][0]}], tokenizer)
            # llama.cpp may put a BOS first, and a space after each of SentencePiece's special tokens.
            if self._programs.tokenize(_file_in(folder), tokenizer.decode(chat), True)[-len(chat) :] != chat:
                self.context.progress.warn("llama.cpp cuts the chat template into other tokens than the source does.")


def _file_in(folder: Path) -> Path:
    return next(folder.glob("*.gguf"))
