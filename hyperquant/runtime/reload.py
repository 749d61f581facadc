"""Turns an export, or its source, into a model that computes what an engine would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from operator import itemgetter
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.utils._pytree import tree_map_only

from hyperquant.core import cache
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.model.names import block_prefix
from hyperquant.planning.plan import Plan
from hyperquant.runtime.attention_taps import CACHE_ARGUMENTS
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.experts import Rounding, group_experts
from hyperquant.runtime.loading import use_generation_config
from hyperquant.runtime.peak import ActivationPeak
from hyperquant.runtime.reader import Values, read_by_layer
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample

_TOKENS_IN_A_BATCH = 1024


class Decoder:
    """Turns what a format stores for a layer back into weights. This one is for a model that is not quantized."""

    attention: str | None = None
    """The implementation of attention that transformers must use, if it matters."""

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        """Puts the layer's weights into `values`, and adds any hooks that round its outputs."""

    def input_roundings(self, layers: Sequence[Layer], values: Values, device: torch.device) -> dict[Layer, Rounding]:
        """For those of one block's layers whose input an engine would round or rotate, the function that does so."""
        return {}


class Reloaded:
    """`checkpoint`, which is a source or an export of it, loaded into the source's skeleton.

    Neither transformers' loader nor Quark's can do this for us: both lose experts under the names that
    engines read, and both need the whole model in memory.
    """

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, skeleton: Skeleton, peak: ActivationPeak) -> None:
        self._checkpoint = checkpoint
        self._decoder = decoder
        self._anatomy = skeleton.anatomy
        self.skeleton = skeleton
        self._peak = peak
        self.renamed: dict[str, str] = {}
        """The source's name for each tensor that the checkpoint stores under another."""

        block_of_prefix = {}
        self._names: dict[int | None, list[str]] = {None: []}
        for index, names in enumerate(self._anatomy.blocks):
            block_of_prefix[block_prefix(names[0])] = index
            self._names[index] = []
        for name in checkpoint.tensors:
            self._names[block_of_prefix.get(block_prefix(name))].append(name)

    @classmethod
    def of(cls, checkpoint: Checkpoint, decoder: Decoder, plan: Plan, context: JobContext) -> "Reloaded":
        """The plan's source, or an export of it, on the job's device."""
        return cls(checkpoint, decoder, Skeleton.of(plan, context.devices.first, decoder.attention), context.peak)

    @torch.no_grad()
    def logits(self, samples: list[Sample], step: Callable[[], None], cache_key: Any = None) -> Iterator[torch.Tensor]:
        """Each sample's logits, holding one block at a time. `step` is called after each block.

        With a key, the last block's outputs are cached, which are far smaller than the logits.
        """
        # The head takes one sample at a time, since a batch's logits are large.
        stream = Stream(self.skeleton, [[sample] for sample in samples])
        self.load(None, self.skeleton.device)
        if cache_key is None:
            stream.outputs = self._last_outputs(samples, step)
        else:
            saved = cache.cached_bytes("outputs", cache_key, partial(self._run_and_save, samples, step))
            stream.outputs = torch.load(BytesIO(saved), self.skeleton.device, weights_only=True)
        for logits in stream.logits():
            yield logits[0]

    def whole(self, devices: Devices) -> Any:
        """The model with all of its blocks, spread over the devices, for generating text."""
        self.load(None, self.skeleton.device)
        for index, block in enumerate(self.skeleton.blocks):
            device = devices.all[index * len(devices.all) // len(self.skeleton.blocks)]
            group_experts(block, self.load(index, device))
            if device != self.skeleton.device:
                add_hook_to_module(
                    block, AlignDevicesHook(device, io_same_device=True, skip_keys=list(CACHE_ARGUMENTS))
                )
        model = self.skeleton.model
        # lm-eval ties the weights again, which would undo a rotated or quantized head.
        model.tie_weights = lambda *_args, **_kwargs: None
        use_generation_config(model, self._checkpoint)
        return model

    def _last_outputs(self, samples: list[Sample], step: Callable[[], None]) -> list[Any]:
        """The last block's output for each sample, as a batch of one."""
        batches = _batches_of_equal_length(samples)
        tokens = []
        for batch in batches:
            tokens.append([samples[number] for number in batch])
        stream = Stream(self.skeleton, tokens)
        self._run_blocks(stream, step)
        outputs: list[Any] = [None] * len(samples)
        for batch, output in zip(batches, stream.outputs, strict=True):
            for row, number in enumerate(batch):
                outputs[number] = tree_map_only(torch.Tensor, itemgetter(slice(row, row + 1)), output)
        return outputs

    def _run_blocks(self, stream: Stream, step: Callable[[], None]) -> None:
        for index in range(len(self._anatomy.blocks)):
            self.load(index, self.skeleton.device)
            with ExitStack() as hooks:
                # The largest activations are those that enter the residual stream, and the stream itself.
                for layer in self._anatomy.layers_in(index):
                    if layer.writes_residual and self.skeleton.value(layer.weight_name) is not None:
                        module = self.skeleton.module(layer)
                        hooks.enter_context(module.register_forward_pre_hook(self._peak.see_input, prepend=True))
                stream.advance(index)
            for output in stream.outputs:
                self._peak.see(output)
            self.skeleton.drop_block(index)
            step()

    def _run_and_save(self, samples: list[Sample], step: Callable[[], None]) -> bytes:
        buffer = BytesIO()
        torch.save(self._last_outputs(samples, step), buffer)
        return buffer.getvalue()

    def load(self, block: int | None, device: torch.device) -> dict[nn.Module, Rounding]:
        """Loads a block, or with None the model's ends, once. Returns the roundings that it put before the layers."""
        layers = self._anatomy.layers_in(block)
        values = read_by_layer(self._checkpoint, self._names[block], layers)
        values = {self.renamed.get(name, name): value for name, value in values.items()}
        roundings = {}
        for layer, rounding in self._decoder.input_roundings(layers, values, device).items():
            module = self.skeleton.module(layer)
            module.register_forward_pre_hook(partial(_round_first_argument, rounding))
            roundings[module] = rounding
        for layer in layers:
            for piece in (layer, *self._anatomy.keys_and_values_in(layer)):
                self._decoder.decode(self.skeleton, piece, values, device)
        if block is None:
            self.skeleton.load_ends(values)
        else:
            self.skeleton.load_block(block, values, device)
        return roundings


def _round_first_argument(rounding: Rounding, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return rounding(args[0]), *args[1:]


def _batches_of_equal_length(samples: list[Sample]) -> list[list[int]]:
    """The samples' numbers, in batches that need no padding."""
    batches = []
    open_batches: dict[int, list[int]] = {}
    for number, sample in enumerate(samples):
        length = len(sample)
        if length not in open_batches or (len(open_batches[length]) + 1) * length > _TOKENS_IN_A_BATCH:
            open_batches[length] = []
            batches.append(open_batches[length])
        open_batches[length].append(number)
    return batches
