"""Runs a checkpoint that was quantized elsewhere, with its activations and its KV cache rounded as it declares."""

from pathlib import Path

import torch

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.formats.checks.contents import names_in_source
from hyperquant.formats.foreign import Foreign
from hyperquant.formats.scheme_decoder import RoundingDecoder
from hyperquant.formats.streamed import StreamedPair
from hyperquant.model.checkpoint import EncodedWeight
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reader import Values, read_stored
from hyperquant.runtime.reload import Reloaded
from hyperquant.runtime.skeleton import Skeleton

_CACHED_AS = {"k": "k", "kv_a": "k", "v": "v"}


class ForeignPair(StreamedPair):
    """A plan's source, and a checkpoint of it that is on this machine."""

    def __init__(self, context: JobContext, plan: Plan, foreign: Foreign) -> None:
        super().__init__(context, plan)
        self._foreign = foreign

    def reload(self, folder: Path) -> Reloaded:
        foreign = self._foreign
        renamed = names_in_source(foreign.checkpoint, self.plan.source, self.plan.anatomy)
        decoder = foreign.contents.decoder_for_source() if foreign.contents else _ExpansionDecoder(foreign, renamed)
        skeleton = Skeleton.of(self.plan, self.context.devices.first, decoder.attention)
        return Reloaded(foreign.checkpoint, decoder, skeleton, self.context.peak, renamed)


class _ExpansionDecoder(RoundingDecoder):
    """The reader has decoded the weights, and has left the scales of activations in the files."""

    def __init__(self, foreign: Foreign, renamed: dict[str, str]) -> None:
        super().__init__()
        self._foreign = foreign
        encoded = foreign.checkpoint.encoded_weights
        self._weights = {renamed.get(name, name): weight for name, weight in encoded.items()}
        self._stored_names = {ours: theirs for theirs, ours in renamed.items()}

    def scheme_of(self, layer: Layer, values: Values) -> Scheme | None:
        weight = self._weight_of(layer)
        if weight is None or weight.scheme is None or not self._foreign.rounds_inputs:
            return None
        return catalog.schemes()[weight.scheme]

    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        weight = self._weight_of(layer)
        if weight is None or weight.input_scale is None:
            return None
        scale = self._read(weight.input_scale)
        return 1 / scale if weight.second_scale_divides else scale

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        if not self._foreign.has_fp8_cache or layer.role != "attention" or layer.projection not in _CACHED_AS:
            return None
        whole = layer.within[0] if layer.within else layer
        module = self._stored_names.get(whole.weight_name, whole.weight_name).removesuffix(".weight")
        attention = module.rpartition(".")[0]
        own = f"{_CACHED_AS[layer.projection]}_scale"
        for name in (f"{module}.{own}", f"{module}.output_scale", f"{attention}.{own}", f"{attention}.kv_scale"):
            if name in self._foreign.checkpoint.stored_tensors:
                return self._read(name)
        # An engine takes a missing scale for 1.
        return torch.ones(())

    def _weight_of(self, layer: Layer) -> EncodedWeight | None:
        return self._weights.get(layer.weight_name) or self._weights.get(layer.tensor)

    def _read(self, name: str) -> torch.Tensor:
        """A stack of experts has a scale for each, of which an engine keeps the largest."""
        return read_stored(self._foreign.checkpoint, [name])[name].float().amax()
