"""Has llama.cpp's programs write a GGUF file and run it, and verifies that file against its 16-bit source."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from hyperquant.core.cache import cached_checksum
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError, shorten
from hyperquant.core.files import remove_hidden_files, writing
from hyperquant.formats.exporter import Exporter, Step
from hyperquant.formats.findings import REQUANTIZE, Verification
from hyperquant.formats.gguf.file import open_gguf
from hyperquant.formats.gguf.layout import layout_of
from hyperquant.formats.gguf.llamacpp import LlamaCpp
from hyperquant.formats.kept_files import copy_files
from hyperquant.model.files import is_for_people
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.text.tokens import Sample, chat_tokens

_SOURCE = "source.gguf"
_IMPORTANCE = "importance.gguf"
_SHORTEST_CONTEXT = 8
_WEIGHTS_AT_ONCE = 1 << 18
_SET_BY_QUANTIZING = ("GGUF.", "general.file_type", "general.quantization_version", "quantize.", "split.")
# Unrelated weights score 1.4.
_MOST_ERROR = 0.95


class GgufExporter(Exporter):
    def __init__(self, context: JobContext, plan: Plan) -> None:
        super().__init__(context, plan)
        self._programs = LlamaCpp(plan.request)
        self._layout = layout_of(plan)
        self._source_file = Path(plan.source.name) if plan.source.file_format else context.scratch / _SOURCE
        self._texts: dict[tuple[int, ...], str] = {}

    def write(self, batches: list[list[Sample]], folder: Path, held_out: Sequence[Sample] = ()) -> None:
        self.context.check_whole_source()
        plan = self.plan
        model = re.sub(r"[^\w.-]", "_", Path(plan.source.name).name.removesuffix(".gguf"))[:100].lstrip(".")
        export = folder / f"{model}-{self._layout.file_type}.gguf"
        # What a stopped job left may be of another recipe's name.
        for stale in set(folder.glob("*.gguf")) - {export}:
            stale.unlink()
        folder.mkdir(exist_ok=True)
        inputs: list[Any] = [self.context.manifest.whole(), str(self._programs.find("llama-quantize"))]
        if not plan.source.file_format:
            convert = partial(self._programs.convert, plan.source)
            self._make_once(self._source_file, inputs, "Converting to GGUF", convert)
        importance = None
        if batches:
            importance = self.context.scratch / _IMPORTANCE
            inputs.append(batches)
            self._make_once(importance, inputs, "Measuring importance", partial(self._measure_importance, batches))
        inputs.append(plan.weights_key)
        self._make_once(export, inputs, "Quantizing", partial(self._quantize, importance))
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
            return self._predictions(self._source_file, samples, step)
        return super().source_logits(samples, step, cache_key)

    def _make_once(self, file: Path, inputs: list[Any], title: str, make: Callable[[Path], object]) -> None:
        """A search's trials share the file, as do a stopped job and the one that goes on from it."""
        store = self.context.store
        if store.has(store.stage_of(file), inputs):
            self.context.progress.say(f"Going on from earlier work, which finished: {title}.")
            return
        with self.context.progress.stage(title), writing(file) as partial_file:
            make(partial_file)
        store.save(store.stage_of(file), inputs, files={file: cached_checksum(file)})

    def _predictions(self, file: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        for done, sample in enumerate(samples, start=1):
            tokens, logits = self._programs.predict(file, self._texts[tuple(sample)], len(sample))
            if tokens != sample:
                raise RunError(Problem(file.name, "llama.cpp's programs cut one text in two ways.", "Update them."))
            self.report_share(step, done, len(samples))
            yield torch.from_numpy(logits).to(self.context.devices.first)

    def _quantize(self, importance: Path | None, target: Path) -> None:
        self._programs.quantize(self._source_file, target, self._layout.file_type, importance, self._layout.overrides)

    def _measure_importance(self, batches: list[list[Sample]], target: Path) -> None:
        source = self._source_file
        samples = list(chain.from_iterable(batches))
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


def check_tensors(export: Path, source: Path, wanted_types: Mapping[str, str]) -> Verification:
    """Compares the GGUF file `export` with its 16-bit GGUF `source`, and returns the faults and each layer's error.

    `wanted_types` gives the type that the recipe asks for, by the tensor's name. Other tensors may have any type.
    """
    try:
        export_file = open_gguf(export)
        source_file = open_gguf(source)
    except RequestError as error:
        return Verification(error.problems, {})

    faults = []
    for key, field in source_file.fields.items():
        if not key.startswith(_SET_BY_QUANTIZING) and _bytes(field) != _bytes(export_file.fields.get(key)):
            faults.append(Problem(key, "This metadata differs from the source's.", REQUANTIZE))

    tensors = {tensor.name: tensor for tensor in export_file.tensors}
    errors = {}
    for original in source_file.tensors:
        name = original.name
        tensor = tensors.get(name)
        if tensor is None or tensor.n_elements != original.n_elements:
            message = "The source has this tensor, but it is missing or of another size."
            faults.append(Problem(name, message, REQUANTIZE))
        elif name in wanted_types and tensor.tensor_type.name != wanted_types[name]:
            message = f"It is {tensor.tensor_type.name}, but the recipe asks for {wanted_types[name]}."
            faults.append(Problem(name, message, REQUANTIZE))
        elif tensor.tensor_type == original.tensor_type:
            # llama-quantize drops a first axis of length 1, as in the norm of a Mamba that has one group.
            if not numpy.array_equal(tensor.data.ravel().view(numpy.uint8), original.data.ravel().view(numpy.uint8)):
                faults.append(Problem(name, "It is not quantized, yet it differs from the source's.", REQUANTIZE))
            elif not all(numpy.isfinite(weights).all() for weights in _decoded(tensor)):
                faults.append(Problem(name, "It holds NaN or infinite values, as the source does.", "Mend the source."))
        else:
            moved = _relative_error(tensor, original)
            errors[name.removesuffix(".weight")] = moved
            if math.isnan(moved) or moved >= _error_limit(tensor):
                message = f"It is further from the source than rounding explains (relative error {moved:.2f})."
                faults.append(Problem(name, message, REQUANTIZE))
    return Verification(tuple(faults), errors)


def _bytes(field: Any) -> bytes | None:
    if field is None:
        return None
    return b"".join(field.parts[index].tobytes() for index in field.data)


def _error_limit(tensor: Any) -> float:
    """Each bit halves the error; an importance matrix gives up some of that on purpose."""
    bits_per_weight = min(8, 8 * tensor.n_bytes / tensor.n_elements)
    limit: float = 8 * 2**-bits_per_weight
    return min(_MOST_ERROR, limit)


def _relative_error(tensor: Any, original: Any) -> float:
    squared_error = 0.0
    squared_source = 0.0
    for after, before in zip(_decoded(tensor), _decoded(original), strict=True):
        squared_error += float(numpy.square(after - before).sum())
        squared_source += float(numpy.square(before).sum())
    return math.sqrt(squared_error / (squared_source or 1))


def _decoded(tensor: Any) -> Iterator[Any]:
    """Yields the tensor's weights as flat arrays, a few rows at a time."""
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    step = max(1, _WEIGHTS_AT_ONCE // int(tensor.shape[0]))
    for start in range(0, len(rows), step):
        stored = rows[start : start + step]
        if tensor.tensor_type.name == "Q1_0":
            # The gguf package has no decoder for this: an FP16 scale, then a sign bit for each of 128 weights.
            blocks = numpy.ascontiguousarray(stored).reshape(-1, 18)
            signs = numpy.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * numpy.float32(2) - 1
            yield (signs * blocks[:, :2].copy().view(numpy.float16)).ravel()
        else:
            yield gguf.dequantize(stored, tensor.tensor_type).ravel()


EXPORTER = GgufExporter
