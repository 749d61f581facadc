"""Carries the calibration text through the blocks, runs the algorithms on each, and observes its activations.

A static scale depends only on their range, whatever the scheme. An algorithm skips experts that see few tokens.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hyperquant.config import catalog
from hyperquant.core import cache
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.gradients import OutputGradients
from hyperquant.quantize.pooled import observe_pooled
from hyperquant.quantize.shares import SampleShare, in_groups, owners_of, regrouped
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import as_numbers
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import OncePerInput, Stream
from hyperquant.runtime.workers import Workers
from hyperquant.text.tokens import Sample

Seen = dict[str, dict[str, list[float]]]
"""Under "inputs" and "outputs", each layer's least and greatest value; under "blocks", those of each block's output."""
LEAST_TOKENS = 32


class Ranges(NamedTuple):
    """For each layer, a tensor of the least and the greatest value seen."""

    inputs: dict[Layer, torch.Tensor]
    outputs: dict[Layer, torch.Tensor]

    def lend_to_idle_experts(self, layers: list[Layer]) -> list[Layer]:
        """Gives each expert that saw no token the widest range of its peers, and returns those layers."""
        idle = [layer for layer in layers if layer.role == "experts" and layer not in self.inputs]
        for layer in idle:
            peers = [seen for peer, seen in self.inputs.items() if peer.role == "experts" and peer.leaf == layer.leaf]
            self.inputs[layer] = torch.stack(torch.stack(peers).aminmax())
        return idle


class Calibration:
    """Ranges do not depend on the scheme, so a job with no algorithm takes them from an earlier one if it can."""

    def __init__(
        self,
        plan: Plan,
        skeleton: Skeleton,
        algorithms: list[Algorithm],
        batches: list[list[Sample]],
        context: JobContext,
        gradients: OutputGradients | None,
    ) -> None:
        self._plan = plan
        self._skeleton = skeleton
        self._algorithms = algorithms
        self._gradients = gradients
        self._workers = context.workers
        self._attention = plan.selection.kv_layers + plan.selection.q_layers
        self._batch_sizes = list(map(len, batches))
        self.idle_experts: list[str] = []
        """The experts that no token has reached, once for each of their layers."""
        self.rare_experts: list[str] = []
        """The experts that the algorithms left alone, since they saw too few tokens."""

        self._key = None
        if batches and not plan.changes_loaded_blocks and plan.anatomy.head not in plan.selection.schemes:
            self._key = context.key_for(batches, plan.recipe.algorithm)
        cached = self._workers.from_first(self._cached_ranges)
        self._is_cached = cached is not None
        self._seen: Seen = cached or {"inputs": {}, "outputs": {}, "blocks": {}}

        self._observes = bool(batches) and not self._is_cached
        self._share = SampleShare(batches if self._observes else [], self._workers, may_cut=plan.learns_from_text)
        self._stream = Stream(skeleton, self._share.batches)
        needs_source = any(algorithm.needs_source_activations for algorithm in plan.algorithms)
        self._source_stream = Stream(skeleton, batches if needs_source else [])
        self._source_inputs: list[torch.Tensor] = []

    @property
    def largest_activation(self) -> float:
        """The greatest magnitude that the text has brought about so far."""
        largest = 0.0
        for by_name in self._seen.values():
            for least, greatest in by_name.values():
                largest = max(largest, -least, greatest)
        return largest

    @property
    def runs_blocks(self) -> bool:
        """Whether blocks must be loaded, since an algorithm changes them or the text goes through them."""
        return self._observes or self._plan.changes_loaded_blocks

    @property
    def state_bytes(self) -> int:
        """About the size of `state`, which is nearly all activations."""
        held = [self._stream.outputs, self._stream.shared, self._source_stream.outputs, self._source_stream.shared]
        return self._workers.count * sum(leaf.nbytes for leaf in tree_leaves(held) if isinstance(leaf, torch.Tensor))

    def state(self) -> dict[str, Any]:
        """All that `restore` needs to go on with the next block. Only the first worker gets it whole."""
        state = {
            "outputs": [self._share.join(self._stream.outputs), self._source_stream.outputs],
            "shared": [self._share.join(self._stream.shared), self._source_stream.shared],
            "batch_sizes": self._batch_sizes,
            "seen": self._seen,
            "idle_experts": self.idle_experts,
            "rare_experts": self.rare_experts,
            "from_cache": self._is_cached,
        }
        # It is saved while the next block runs, so it shares no list with this object.
        copy: dict[str, Any] = tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
        return copy

    def restore(self, state: dict[str, Any]) -> bool:
        """Takes up a stopped job's state, and returns whether that was possible."""
        # Work that took its ranges from the cache has no activations to go on from, should the cache be gone.
        if state["from_cache"] and not self._is_cached:
            return False
        self.idle_experts = state["idle_experts"]
        self.rare_experts = state["rare_experts"]
        if not self._is_cached:
            # The batches have become smaller if memory ran out.
            in_our_batches = partial(regrouped, sizes=state["batch_sizes"], new_sizes=self._batch_sizes)
            outputs, self._source_stream.outputs = map(in_our_batches, state["outputs"])
            self._stream.outputs = self._share.take(outputs, self._skeleton.device)
            shared, self._source_stream.shared = map(in_our_batches, state["shared"])
            self._stream.shared = self._share.take(shared, self._skeleton.device)
            self._seen = state["seen"]
        return True

    def run_unquantized(self, block: int) -> None:
        """Runs the block while it is still as the source has it, for the algorithms that compare with that."""
        self._source_inputs = self._source_stream.hidden_states(block)
        self._source_stream.advance(block)

    def run(self, block: int | None, schemes: dict[Layer, str]) -> Ranges:
        """Runs the algorithms on a block, then the text through it, and returns its ranges. None is the head."""
        if block is not None and schemes and self._plan.changes_loaded_blocks:
            self._apply_algorithms(block, schemes)
        attention = [layer for layer in self._attention if layer.block == block]
        if self._observes and (block is not None or schemes):
            self._observe(block, attention)

        learns = self._plan.learns_from_text
        calibrated = [layer for layer, name in schemes.items() if learns or catalog.schemes()[name].static]
        ranges = Ranges(self._as_tensors("inputs", calibrated), self._as_tensors("outputs", attention))
        self.idle_experts += [layer.parent for layer in ranges.lend_to_idle_experts(calibrated)]
        return ranges

    def store_ranges(self) -> None:
        """Keeps the whole model's ranges for later jobs."""
        if self._key and not self._is_cached and self._workers.is_first:
            cache.store("ranges", self._key, self._seen)

    def _apply_algorithms(self, index: int, schemes: dict[Layer, str]) -> None:
        workers = self._workers
        device = self._skeleton.device
        rare = set()
        pooled = None
        if self._skeleton.dtype == torch.float16:
            # An overflow must show before the algorithms learn from it.
            self._stream.try_block(index)
        if self._plan.learns_from_text:
            found = _rarely_chosen_experts(self._stream, index, schemes, workers)
            self.rare_experts += found
            rare = set(found)
            pooled = observe_pooled(self._plan, self._stream, index, workers)
        gradients = []
        if self._gradients:
            gradients = self._share.take(self._gradients.after_block(index), device)

        owners = owners_of(schemes, workers)

        def block_with(layers: list[Layer]) -> Block:
            block = Block(self._plan, self._skeleton, index, self._stream, layers, workers, owners)
            block.source_inputs = self._source_inputs
            block.output_gradients = gradients
            block.pooled = pooled
            return block

        layers = [layer for layer in schemes if layer.role != "router"]
        for algorithm in self._algorithms:
            algorithm.prepare(block_with(layers))
        for group in in_groups(self._plan, [layer for layer in layers if layer.parent not in rare], workers, device):
            block = block_with(group)
            for algorithm in self._algorithms:
                algorithm.apply(block)
            if self._plan.feeds_errors_forward:
                for linear, owner in block.owners.items():
                    linear.weight.data = workers.copy_from(owner, linear.weight.data)

    def _cached_ranges(self) -> Seen | None:
        if self._key is None:
            return None
        seen: Seen | None = cache.recall("ranges", self._key)
        if seen and all(layer.name in seen["outputs"] for layer in self._attention):
            return seen
        return None

    def _observe(self, block: int | None, attention: list[Layer]) -> None:
        """Runs the text through a block or the head, and notes the ranges of inputs and of `attention`'s outputs."""
        skeleton = self._skeleton
        inputs: dict[str, torch.Tensor] = {}
        outputs: dict[str, torch.Tensor] = {}
        # q, k and v read one tensor, and so do gate and up.
        extremes_of = OncePerInput(lambda values: torch.stack(values.aminmax()))

        def see(ranges: dict[str, torch.Tensor], name: str, _module: Any, args: Any, output: Any = None) -> None:
            """As a pre-hook it sees the module's input, and as a hook its output."""
            values = args[0] if output is None else output
            if values.numel() == 0:
                return
            seen = extremes_of(values)
            ranges[name] = torch.stack(torch.cat([ranges[name], seen]).aminmax()) if name in ranges else seen

        with ExitStack() as hooks:
            for layer in self._plan.anatomy.layers_in(block):
                if layer.role != "other" and skeleton.value(layer.weight_name) is not None:
                    module = skeleton.module(layer)
                    hooks.enter_context(module.register_forward_pre_hook(partial(see, inputs, layer.name)))
            for layer in attention:
                for module in skeleton.attention_operands(layer):
                    hooks.enter_context(module.register_forward_hook(partial(see, outputs, layer.name)))
            if block is None:
                for _ in self._stream.logits():
                    pass
            else:
                self._stream.advance(block)
        mine = {"inputs": as_numbers(inputs), "outputs": as_numbers(outputs)}
        if block is not None:
            mine["blocks"] = {str(block): [-self._stream.largest_output, self._stream.largest_output]}
        for theirs in self._workers.from_all(mine):
            self._widen(theirs)

    def _widen(self, more: Seen) -> None:
        for side, ranges in more.items():
            for name, extremes in ranges.items():
                both = [*extremes, *self._seen[side].get(name, ())]
                # min and max may pass over a NaN, which verification must see.
                if not any(map(math.isnan, both)):
                    self._seen[side][name] = [min(both), max(both)]
                else:
                    self._seen[side][name] = [math.nan, math.nan]

    def _as_tensors(self, side: str, layers: list[Layer]) -> dict[Layer, torch.Tensor]:
        seen, dtype = self._seen[side], self._skeleton.dtype
        return {layer: torch.tensor(seen[layer.name], dtype=dtype) for layer in layers if layer.name in seen}


def _rarely_chosen_experts(stream: Stream, block: int, layers: Iterable[Layer], workers: Workers) -> list[str]:
    """The names of the experts among a loaded block's `layers` that get fewer than LEAST_TOKENS.

    Tokens with the very same activations, such as the opening of every chat, count once. Lone tokens serve only the
    sinks, and do not count.
    """
    skeleton = stream.skeleton
    seen: dict[str, set[float]] = {}
    with ExitStack() as hooks:
        for layer in layers:
            if layer.role == "experts" and layer.parent not in seen:
                tokens = seen[layer.parent] = set()
                hooks.enter_context(skeleton.module(layer).register_forward_pre_hook(partial(_note_tokens, tokens)))
        if not seen:
            return []
        for (args, kwargs), hidden in zip(stream.calls(block), stream.hidden_states(block), strict=True):
            if hidden.shape[1] > 1:
                skeleton.blocks[block](*args, **kwargs)
            if min(map(len, seen.values())) >= LEAST_TOKENS:
                break
    for theirs in workers.from_all(seen):
        for expert, tokens in theirs.items():
            seen[expert] = seen[expert] | tokens
    return [expert for expert, tokens in seen.items() if len(tokens) < LEAST_TOKENS]


def _note_tokens(seen: set[float], _linear: Any, args: tuple[torch.Tensor]) -> None:
    if len(seen) < LEAST_TOKENS:
        # A token's sum is enough to tell it from the others.
        seen.update(args[0].sum(-1, dtype=torch.float64).flatten().tolist())
