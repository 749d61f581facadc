"""Runs a checkpoint that was quantized elsewhere, with its activations and its KV cache rounded as it declares."""

from dataclasses import replace
from pathlib import Path

import torch

from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.checks.contents import names_in_source
from hyperquant.formats.exporter import StreamedPair
from hyperquant.formats.foreign import Foreign
from hyperquant.formats.scheme_decoder import RoundingDecoder, SchemeDecoder
from hyperquant.model.checkpoint import EncodedWeight, Storage
from hyperquant.model.expansion import without_storage
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reader import Values, names_by_block, read_stored
from hyperquant.runtime.reload import Reloaded
from hyperquant.runtime.skeleton import Skeleton

_CACHED_AS = {"k": "k", "kv_a": "k", "v": "v"}


class ForeignPair(StreamedPair):
    """A plan's source, and a checkpoint of it that is on this machine."""

    def __init__(self, context: JobContext, plan: Plan, foreign: Foreign) -> None:
        super().__init__(context, plan)
        self._foreign = foreign
        self._require_a_use_for_all()

    def reload(self, folder: Path) -> Reloaded:
        foreign = self._foreign
        renamed = names_in_source(foreign.checkpoint, self.plan.source, self.plan.anatomy)
        decoder = SchemeDecoder(foreign.contents) if foreign.contents else _ExpansionDecoder(foreign, renamed)
        return Reloaded(foreign.checkpoint, decoder, self._skeleton(decoder.attention), self.context.peak, renamed)

    def _skeleton(self, attention: str | None) -> Skeleton:
        """It has the source's tensors and the checkpoint's config, which is the one that an engine reads."""
        plan, checkpoint = self.plan, self._foreign.checkpoint
        config = without_storage(checkpoint.config)
        model = replace(checkpoint, config=config, tensors=plan.source.tensors, storage=Storage({}, {}))
        return Skeleton(model, plan.anatomy, plan.request.trust_remote_code, self.context.devices.first, attention)

    def _require_a_use_for_all(self) -> None:
        """Some tools add tensors that only their own code applies. Older ones also add biases that are all zero."""
        source, anatomy, contents = self.plan.source, self.plan.anatomy, self._foreign.contents
        plain = contents.unpacked if contents else self._foreign.checkpoint
        renamed = names_in_source(plain, source, anatomy)
        skeleton = self._skeleton(None)
        for block, names in names_by_block(plain, anatomy, renamed).items():
            for name in names if block is not None else ():
                ours = renamed.get(name, name)
                if ours in source.tensors or skeleton.value(ours) is not None or name.endswith("inv_freq"):
                    continue
                if not name.endswith(".bias") or read_stored(self._foreign.checkpoint, [name])[name].any():
                    message = "The source has no such tensor, so hyperquant cannot tell what an engine does with it."
                    raise RequestError(Problem(name, message, "Check that --source names this checkpoint's source."))


class _ExpansionDecoder(RoundingDecoder):
    """The reader has decoded the weights, and has left the scales of activations in the files."""

    def __init__(self, foreign: Foreign, renamed: dict[str, str]) -> None:
        super().__init__()
        self._foreign = foreign
        encoded = foreign.checkpoint.encoded_weights
        self._weights = {renamed.get(name, name): weight for name, weight in encoded.items()}
        self._stored_names = {ours: theirs for theirs, ours in renamed.items()}

    def weight_of(self, layer: Layer, values: Values) -> EncodedWeight | None:
        if not self._foreign.rounds_inputs:
            return None
        return self._weights.get(layer.weight_name) or self._weights.get(layer.tensor)

    def scale_named(self, name: str, values: Values) -> torch.Tensor:
        """A stack of experts has a scale for each, of which an engine keeps the largest."""
        return read_stored(self._foreign.checkpoint, [name])[name].float().amax()

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        if not self._foreign.has_fp8_cache or layer.role != "attention" or layer.projection not in _CACHED_AS:
            return None
        whole = layer.within[0] if layer.within else layer
        module = self._stored_names.get(whole.weight_name, whole.weight_name).removesuffix(".weight")
        attention = module.rpartition(".")[0]
        own = f"{_CACHED_AS[layer.projection]}_scale"
        for name in (f"{module}.{own}", f"{module}.output_scale", f"{attention}.{own}", f"{attention}.kv_scale"):
            if name in self._foreign.checkpoint.stored_tensors:
                return self.scale_named(name, values)
        # An engine takes a missing scale for 1.
        return torch.ones(())
