"""Carries the calibration text through the blocks, runs the algorithms on each, and gives its activation ranges."""

import math
from functools import partial
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.core import cache
from hyperquant.model.identity import identity
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.gradients import OutputGradients
from hyperquant.quantize.ranges import Ranges
from hyperquant.quantize.routing import rarely_chosen_experts
from hyperquant.quantize.shares import SampleShare, in_groups, owners_of, regrouped
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.peak import ActivationPeak
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample

Seen = dict[str, dict[str, list[float]]]
"""Under "inputs" and "outputs", each layer's least and greatest value; under "blocks", those of each block's output."""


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
        self._idle_experts: list[str] = []
        self.rare_experts: list[str] = []
        """The experts that the algorithms left alone, since they saw too few tokens."""

        self._key = None
        if batches and not plan.changes_loaded_blocks and plan.anatomy.head not in plan.selection.schemes:
            self._key = [identity(plan.source), batches, plan.recipe.algorithm, context.devices.name, cache.versions()]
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
    def idle_experts(self) -> list[str]:
        """The experts that no token has reached."""
        return list(dict.fromkeys(self._idle_experts))

    @property
    def largest_activation(self) -> float:
        """The greatest magnitude that the text has brought about so far."""
        largest = 0.0
        for by_name in self._seen.values():
            for least, greatest in by_name.values():
                largest = max(largest, -least, greatest)
        return largest

    def state(self) -> dict[str, Any]:
        """All that `restore` needs to go on with the next block. Only the first worker gets it whole."""
        return {
            "outputs": [self._share.join(self._stream.outputs), self._source_stream.outputs],
            "shared": [self._share.join(self._stream.shared), self._source_stream.shared],
            "batch_sizes": self._batch_sizes,
            "seen": self._seen,
            "idle_experts": self._idle_experts,
            "rare_experts": self.rare_experts,
            "from_cache": self._is_cached,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Takes up a stopped job's state, and returns whether that was possible."""
        # Work that took its ranges from the cache has no activations to go on from, should the cache be gone.
        if state["from_cache"] and not self._is_cached:
            return False
        self._idle_experts = state["idle_experts"]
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
        if self._observes:
            self._observe(block, attention)

        calibrated = []
        for layer, scheme in schemes.items():
            if self._plan.learns_from_text or catalog.schemes()[scheme].static:
                calibrated.append(layer)
        ranges = Ranges(self._as_tensors("inputs", calibrated), self._as_tensors("outputs", attention))
        for layer in ranges.lend_to_idle_experts(calibrated):
            self._idle_experts.append(layer.parent)
        return ranges

    def store_ranges(self) -> None:
        """Keeps the whole model's ranges for later jobs."""
        if self._key and not self._is_cached and self._workers.is_first:
            cache.store("ranges", self._key, self._seen)

    def _apply_algorithms(self, index: int, schemes: dict[Layer, str]) -> None:
        workers = self._workers
        device = self._skeleton.device
        rare = set()
        if self._skeleton.dtype == torch.float16:
            # An overflow must show before the algorithms learn from it.
            self._stream.try_block(index)
        if self._plan.learns_from_text:
            found = rarely_chosen_experts(self._skeleton, self._stream, index, schemes, workers)
            self.rare_experts += found
            rare = set(found)
        layers = [layer for layer in schemes if layer.role != "router" and layer.parent not in rare]
        gradients = []
        if self._gradients:
            gradients = self._share.take(self._gradients.after_block(index), device)

        owners = owners_of(schemes, workers)
        for group in in_groups(self._plan, layers, workers, device):
            block = Block(self._plan, self._skeleton, index, self._stream, group, workers, owners)
            block.source_inputs = self._source_inputs
            block.output_gradients = gradients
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
        layers = []
        for layer in self._plan.anatomy.layers_in(block):
            if layer.role != "other" and self._skeleton.value(layer.weight_name) is not None:
                layers.append(layer)
        ranges = Ranges({}, {})
        with ranges.observing(self._skeleton, layers, attention):
            if block is None:
                for _ in self._stream.logits():
                    pass
            else:
                self._stream.advance(block)
        mine = {"inputs": _as_numbers(ranges.inputs), "outputs": _as_numbers(ranges.outputs), "blocks": {}}
        if block is not None:
            peak = ActivationPeak()
            for output in self._stream.outputs:
                peak.see(output)
            mine["blocks"][str(block)] = [-peak.value, peak.value]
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
        seen = self._seen[side]
        tensors = {}
        for layer in layers:
            if layer.name in seen:
                tensors[layer] = torch.tensor(
                    seen[layer.name], dtype=self._skeleton.dtype, device=self._skeleton.device
                )
        return tensors


def _as_numbers(ranges: dict[Layer, torch.Tensor]) -> dict[str, list[float]]:
    """A GPU is waited for once for all layers."""
    if not ranges:
        return {}
    extremes = torch.stack(list(ranges.values())).tolist()
    return {layer.name: least_and_greatest for layer, least_and_greatest in zip(ranges, extremes, strict=True)}
