"""Turns an export, or its source, into a model that computes what an engine would."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from hyperquant.core import cache
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.model.names import block_prefix
from hyperquant.planning.evaluation import POSITIONS_AT_ONCE
from hyperquant.planning.plan import Plan
from hyperquant.runtime.attention_taps import CACHE_ARGUMENTS
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import CPU, Devices, from_bytes, to_bytes
from hyperquant.runtime.experts import Rounding, group_experts, recording_routing
from hyperquant.runtime.loading import use_generation_config
from hyperquant.runtime.reader import Values, by_layer, names_by_block, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import ActivationPeak, Stream, each_sample, hidden_of
from hyperquant.runtime.trace import Trace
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

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Decoder,
        skeleton: Skeleton,
        peak: ActivationPeak,
        renamed: dict[str, str] | None = None,
    ) -> None:
        """`renamed` has the source's name for each tensor that the checkpoint stores under another."""
        self.checkpoint = checkpoint
        self._decoder = decoder
        self._anatomy = skeleton.anatomy
        self.skeleton = skeleton
        self.peak = peak
        self._renamed = renamed or {}
        self._names = names_by_block(checkpoint, self._anatomy, self._renamed)

    @classmethod
    def of(cls, checkpoint: Checkpoint, decoder: Decoder, plan: Plan, context: JobContext) -> "Reloaded":
        """The plan's source, or an export of it, on the job's device."""
        return cls(checkpoint, decoder, Skeleton.of(plan, context.devices.first, decoder.attention), context.peak)

    def logits(self, samples: list[Sample], step: Callable[[], None], cache_key: Any = None) -> Iterator[torch.Tensor]:
        """Yields each sample's logits, reading one block at a time. `step` is called after each block."""
        yield from self.predict(samples, step, cache_key).logits()

    def predict(
        self, samples: list[Sample], step: Callable[[], None], cache_key: Any = None, openers: Sequence[int] = ()
    ) -> "Prediction":
        """Runs the samples through every block, as a `Prediction`, and calls `step` after each."""
        prediction = Prediction(self, samples, cache_key, openers)
        self.load(None, self.skeleton.device)
        for index in range(len(self._anatomy.blocks)):
            prediction.advance(index)
            step()
        return prediction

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
        use_generation_config(model, self.checkpoint)
        return model

    def load(self, block: int | None, device: torch.device, stored: Values | None = None) -> dict[nn.Module, Rounding]:
        """Loads a block once, or with None all that is outside the blocks. Returns the roundings of its inputs.

        The tensors are read from the checkpoint, unless the caller has them as they are `stored`.
        """
        layers = [layer for layer in self._anatomy.layers_in(block) if not layer.in_draft]
        if stored is None:
            # Outside the blocks there may be much that the model has no use for, such as a tower for sound.
            names = set(self._names[block]) - set(_in_draft(self.checkpoint, self._anatomy) if block is None else ())
            stored = read_tensors(self.checkpoint, sorted(names), CPU if block is None else device)
        values, roundings = self._decoded(self.skeleton, layers, stored, device)

        if block is None:
            self.skeleton.load_outside(values)
        else:
            self.skeleton.load_block(block, values, device)
        return roundings

    def draft_head(self, checkpoint: Checkpoint) -> Any:
        """transformers' model of the draft head, with the weights in `checkpoint`, or None if it cannot run that."""
        draft = self.skeleton.of_draft()
        if draft is None:
            return None

        layers = [it for it in self._anatomy.layers if it.in_draft and draft.value(it.weight_name) is not None]
        stored = read_tensors(checkpoint, _in_draft(checkpoint, self._anatomy), draft.device)
        draft.load(self._decoded(draft, layers, stored, draft.device)[0], draft.device)
        return draft.model

    def _decoded(
        self, skeleton: Skeleton, layers: list[Layer], stored: Values, device: torch.device
    ) -> tuple[Values, dict[nn.Module, Rounding]]:
        """Returns the tensors with the layers' weights decoded, and has their modules round as an engine's do."""
        values = by_layer({self._renamed.get(name, name): value for name, value in stored.items()}, layers)
        roundings = {}
        for layer, rounding in self._decoder.input_roundings(layers, values, device).items():
            module = skeleton.module(layer)
            module.register_forward_pre_hook(partial(_round_first_argument, rounding))
            roundings[module] = rounding
        for layer in self._anatomy.with_keys_and_values(layers):
            self._decoder.decode(skeleton, layer, values, device)
        return values, roundings


class Prediction:
    """Samples on their way through a model whose embedding and head are loaded, and which is given its blocks in turn.

    With a `cache_key`, the last block's outputs are cached, which are far smaller than the logits. Each of the
    `openers` runs as a sequence of one token, which shows only in the `trace`.
    """

    def __init__(
        self, model: Reloaded, samples: list[Sample], cache_key: Any = None, openers: Sequence[int] = ()
    ) -> None:
        self.model = model
        self._samples = samples
        self._cache_key = [cache_key, list(openers)] if cache_key else None
        self._batches = _batches_of_equal_length(samples)
        batches = [[samples[number] for number in batch] for batch in self._batches]
        if openers:
            batches.append([[token] for token in openers])
        self._stream = Stream(model.skeleton, batches)
        self.trace = Trace([sequence[0] for batch in batches for sequence in batch])

        cached = cache.recall_bytes("hidden", self._cache_key) if cache_key else None
        self._was_cached = cached is not None
        if cached is not None:
            self._stream.outputs, trace = from_bytes(cached, model.skeleton.device)
            self.trace = Trace(**trace)

    @torch.no_grad()
    def advance(self, index: int, stored: Values | None = None) -> None:
        """Loads this block, as `Reloaded.load` does, runs it and frees it."""
        if self._was_cached:
            return
        skeleton, peak = self.model.skeleton, self.model.peak
        self.model.load(index, skeleton.device, stored)
        with ExitStack() as hooks:
            # The largest activations are those that enter the residual stream, and the stream itself.
            for layer in skeleton.anatomy.layers_in(index):
                if layer.writes_residual and skeleton.value(layer.weight_name) is not None:
                    hooks.enter_context(skeleton.module(layer).register_forward_pre_hook(peak.see_input, prepend=True))
            routing = hooks.enter_context(recording_routing(skeleton.blocks[index]))
            self._stream.advance(index)
        self.trace.see(index, self._stream.outputs, routing[: len(self._batches)])
        peak.note(self._stream.largest_output)
        skeleton.drop_block(index)

    @torch.no_grad()
    def logits(self, most_positions: int | None = None) -> Iterator[torch.Tensor]:
        """Yields each sample's logits, once every block has been run, whole or in runs of `most_positions`."""
        outputs = self._stream.outputs[: len(self._batches)]
        if self._cache_key and not self._was_cached:
            cache.store_bytes("hidden", self._cache_key, to_bytes((outputs, vars(self.trace))))

        numbers = chain.from_iterable(self._batches)
        by_sample = dict(zip(numbers, each_sample(outputs, map(len, self._batches)), strict=True))
        # The head takes one sample at a time, since a batch's logits are large.
        singly = Stream(self.model.skeleton, [[sample] for sample in self._samples])
        for number, sample in enumerate(self._samples):
            at_once = most_positions or len(sample)
            for start in range(0, len(sample), at_once):
                positions = slice(start, start + at_once)
                output = by_sample[number]
                yield singly.logits_at(number, positions, hidden_of(output)[:, positions], output)[0]

    @torch.no_grad()
    def draft_choices(self, checkpoint: Checkpoint) -> list[torch.Tensor] | None:
        """For each token of each sample but the first, the draft head's choice of the token after it.

        The head is that of `checkpoint`. It is given the text's own tokens, once every block has been run.
        """
        draft = self.model.draft_head(checkpoint)
        if draft is None:
            return None

        runs: list[torch.Tensor] = []
        head = self.model.skeleton.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _head, args: runs.append(args[0]), prepend=True):
            deque(self.logits(POSITIONS_AT_ONCE), maxlen=0)
        states = torch.cat(runs, dim=1).split(list(map(len, self._samples)), dim=1)

        choices = []
        for sample, state in zip(self._samples, states, strict=True):
            tokens = torch.tensor([sample[1:]], device=state.device)
            positions = torch.arange(1, len(sample), device=state.device)[None]
            drafted = draft.forward_layer(0, state[:, :-1], positions, None, input_ids=tokens)
            choices.append(torch.cat([head(run).argmax(-1) for run in drafted[0].split(POSITIONS_AT_ONCE)]).cpu())
        draft.layers.to("meta")
        return choices


def _in_draft(checkpoint: Checkpoint, anatomy: Anatomy) -> list[str]:
    """The names of the draft head's tensors, in the source of this anatomy or in an export of it."""
    # An export adds scales beside a layer's weight, and may split a stack of experts.
    prefixes = tuple({block_prefix(name).removesuffix("weight") for name in anatomy.draft})
    return [name for name in checkpoint.tensors if name.startswith(prefixes)]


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
