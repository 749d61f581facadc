"""Runs a checkpoint beside its source on a short text, a block at a time, and finds the parts that compute otherwise.

Each part of a block, such as its attention, starts from the source's values, so that errors do not add up and a fault
is named where it lies. Smoothing leaves a part's output as it was. A rotation is read off the two embeddings.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from hyperquant.core.errors import Problem, first_line
from hyperquant.formats.checks.contents import ExportContents, names_in_source
from hyperquant.formats.findings import REQUANTIZE, RUNS_AS_THE_SOURCE
from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.model import storage
from hyperquant.model.architecture import is_built_in, own_tokenizer_class
from hyperquant.model.layer import Layer
from hyperquant.model.names import block_prefix
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import read_tokenizer
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import ActivationPeak, Stream, hidden_of
from hyperquant.text.general import probe
from hyperquant.text.tokens import Sample

_SAMPLES = 4
_TOKENS = 64
# The most by which a part's output may be off, as a share of its size, by the fewest bits of its weights.
# A part that gives zeros is off by 1. docs/evidence.md has the figures of sound exports.
_MOST_ERROR = {8: 0.5, 4: 0.85}
# Where nothing is quantized, only the type's own rounding remains.
_MOST_ERROR_UNQUANTIZED = 0.1
_ROWS_FOR_EACH_COLUMN = 3


def check_forward_pass(contents: ExportContents) -> tuple[list[Problem], list[str]]:
    """Returns a fault for each part of the checkpoint whose output is not its source's, and what was not checked."""
    source, anatomy = contents.source, contents.source_anatomy
    assert source is not None
    assert anatomy is not None
    if any(layer.scheme is None for layer in contents.quantized) or contents.shared_rotations:
        return [], [f"{RUNS_AS_THE_SOURCE}, since some of its layers are in a format that is not one of ours"]
    if any(layer.source is None for layer in contents.quantized):
        return [], [f"{RUNS_AS_THE_SOURCE}, since some of its layers have no counterpart in the source"]
    if not is_built_in(source) or own_tokenizer_class(source):
        return [], [f"{RUNS_AS_THE_SOURCE}, since transformers cannot run it without the model's own code"]
    decoder = SchemeDecoder(contents)
    decoder.forgives_outliers = True
    device = choose_devices("auto").first
    renamed = names_in_source(contents.export, source, anatomy)
    try:
        skeleton = partial(Skeleton, source, anatomy, False, device, decoder.attention)
        of_source = Reloaded(source, Decoder(), skeleton(), ActivationPeak())
        of_export = Reloaded(contents.export, decoder, skeleton(), ActivationPeak(), renamed)
        batch = probe(read_tokenizer(source, trust=False), _SAMPLES, _TOKENS)
    except Exception as error:  # transformers raises many kinds of error for a model that it cannot take.
        return [], [f"{RUNS_AS_THE_SOURCE}, since transformers cannot load the source: {first_line(error)}"]

    with torch.no_grad(), fast_cpu_linear():
        comparison = _Comparison(contents, of_source, of_export)
        faults = list(comparison.faults(batch))
    skipped = []
    if unreached := len(comparison.experts_not_reached):
        skipped.append(f"{unreached} of the experts in the forward pass, since no token chose them")
    if any(layer.has_unknown_inputs for layer in contents.quantized):
        skipped.append("the scales of activations in schemes that are not ours")
    return faults, skipped


class _Comparison:
    """Holds one block of each model at a time."""

    def __init__(self, contents: ExportContents, source: Reloaded, export: Reloaded) -> None:
        self._source = source
        self._export = export
        self._both = (source, export)
        self._anatomy = source.skeleton.anatomy
        self._bits = {layer.source: storage.bits(layer.scheme) for layer in contents.quantized if layer.scheme}
        self._rotation: torch.Tensor | None = None
        self._expected: dict[str, Any] = {}
        self.errors: dict[str, tuple[float, float]] = {}
        """For each part, by how much its output is off, and by how much it may be."""
        self.experts_not_reached = {layer.parent for layer in self._anatomy.layers if layer.role == "experts"}

    def faults(self, batch: list[Sample]) -> Iterator[Problem]:
        """Runs both models on the batch, and yields a fault for each part that is too far off."""
        for model in self._both:
            model.load(None, model.skeleton.device)
        self._compare_embeddings()
        stream = Stream(self._source.skeleton, [batch])
        in_export = Stream(self._export.skeleton, [batch])
        for index in range(len(self._anatomy.blocks)):
            self._compare_block(index, stream, in_export)
        expected, found = (next(each.logits()).float() for each in (stream, in_export))
        head = self._anatomy.head
        assert head is not None
        centred = [logits - logits.mean(-1, keepdim=True) for logits in (expected, found)]
        self.errors[f"{head.name} or the last norm"] = (_error(*centred), self._limit([head]))

        for name, (error, limit) in self.errors.items():
            if not error <= limit:
                message = f"Its output is {error:.0%} off the source's, where rounding explains up to {limit:.0%}."
                yield Problem(name, message, f"Check that this is its source. {REQUANTIZE}")

    def _compare_embeddings(self) -> None:
        """If they differ, the rotation is the matrix that comes nearest to turning the one into the other."""
        tables = [model.skeleton.model.get_input_embeddings().weight for model in self._both]
        if torch.equal(*tables):
            return
        step = max(1, len(tables[0]) // (_ROWS_FOR_EACH_COLUMN * tables[0].shape[1]))
        before, after = (table[::step].float() for table in tables)
        # The matrix of a rotation is the orthogonal factor of this product (Schönemann, 1966).
        left, _, right = torch.linalg.svd(before.T.double() @ after.double())
        self._rotation = (left @ right).float()
        self.errors[str(self._anatomy.embedding)] = (_error(self._turned(before), after), _MOST_ERROR_UNQUANTIZED)

    def _compare_block(self, index: int, stream: Stream, in_export: Stream) -> None:
        layers = self._anatomy.layers_in(index)
        skeleton = self._source.skeleton
        by_part = defaultdict(list)
        for layer in layers:
            by_part[skeleton.path_in_block(layer).partition(".")[0]].append(layer)
        parts = [part for part, members in by_part.items() if any(layer.writes_residual for layer in members)]
        name = block_prefix(self._anatomy.blocks[index][0])

        with ExitStack() as hooks:
            for model in self._both:
                model.load(index, skeleton.device)
                hooks.callback(model.skeleton.drop_block, index)
            for layer in layers:
                if layer.expert and layer.writes_residual:
                    hooks.enter_context(skeleton.module(layer).register_forward_pre_hook(partial(self._reach, layer)))
            for part in parts:
                limit = self._limit(by_part[part] if len(by_part) == len(parts) else layers)
                ours, theirs = (model.skeleton.blocks[index].get_submodule(part) for model in self._both)
                hooks.enter_context(ours.register_forward_hook(partial(self._keep, name + part)))
                hooks.enter_context(theirs.register_forward_hook(partial(self._compare, name + part, limit)))
            stream.advance(index)
            [(args, kwargs)] = in_export.calls(index)
            found = self._export.skeleton.blocks[index](*args, **kwargs)

        # With each part's output put right, only the norms after them could still change the block's.
        self._expected[name] = hidden_of(stream.outputs[0])
        limit = _MOST_ERROR_UNQUANTIZED if parts else self._limit(layers)
        in_export.outputs = [self._compare(name, limit, None, (), found)]

    def _reach(self, layer: Layer, _module: nn.Module, _args: Any) -> None:
        self.experts_not_reached.discard(layer.parent)

    def _keep(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        # Some blocks add to it in place.
        self._expected[name] = hidden_of(output).clone()

    def _compare(self, name: str, limit: float, _module: nn.Module | None, _args: Any, output: Any) -> Any:
        """Notes how far the export's output is off, and returns the source's in its place."""
        found = hidden_of(output)
        expected = self._turned(self._expected.pop(name))
        self.errors[name.removesuffix(".")] = (_error(expected, found), limit)
        expected = expected.to(found.dtype, copy=True)
        return (expected, *output[1:]) if isinstance(output, tuple) else expected

    def _turned(self, values: torch.Tensor) -> torch.Tensor:
        return values if self._rotation is None else values.float() @ self._rotation

    def _limit(self, layers: list[Layer]) -> float:
        bits = [self._bits[layer] for layer in layers if layer in self._bits]
        return _MOST_ERROR[8 if min(bits, default=8) >= 8 else 4]


def _error(expected: torch.Tensor, found: torch.Tensor) -> float:
    """The larger of two relative errors: that of a typical token, and that of all, in which large tokens count most."""
    expected, found = expected.float().flatten(0, -2), found.float().flatten(0, -2)
    sizes, errors = expected.norm(dim=1), (found - expected).norm(dim=1)
    tiny = torch.finfo(sizes.dtype).tiny
    return float(torch.maximum((errors / (sizes + tiny)).median(), errors.norm() / (sizes.norm() + tiny)))
