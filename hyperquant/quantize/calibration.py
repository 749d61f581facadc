"""Carries the calibration text through the blocks, and gives each block's activation ranges."""

from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.core import cache
from hyperquant.model.anatomy import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms import dispatch as algorithms
from hyperquant.quantize.ranges import Ranges
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.tokens import Sample

Seen = dict[str, dict[str, list[float]]]
"""Under "inputs" and "outputs", each layer's least and greatest value."""


class Calibration:
    """Ranges do not depend on the scheme, so a job with no algorithm takes them from an earlier one if it can."""

    def __init__(self, plan: Plan, skeleton: Skeleton, batches: list[list[Sample]], device_name: str) -> None:
        self._plan, self._skeleton = plan, skeleton
        self._attention = plan.selection.kv_layers + plan.selection.q_layers
        self._key = None
        if batches and not plan.learning_algorithms and plan.anatomy.head not in plan.selection.schemes:
            self._key = [cache.identity(plan.source), batches, plan.recipe.algorithm, device_name, cache.versions()]
        known = cache.recall("ranges", self._key) if self._key else None
        self.is_cached = known is not None and all(layer.name in known["outputs"] for layer in self._attention)
        self._seen: Seen = known if known and self.is_cached else {"inputs": {}, "outputs": {}}
        self._stream = Stream(skeleton, [] if self.is_cached else batches)
        needs_reference = set(plan.recipe.algorithm) & set(algorithms.NEED_REFERENCE)
        self._reference = Stream(skeleton, batches if needs_reference else [])
        self._reference_inputs: list[torch.Tensor] = []
        self._idle_experts: list[str] = []

    @property
    def idle_experts(self) -> list[str]:
        return list(dict.fromkeys(self._idle_experts))

    def state(self) -> dict[str, Any]:
        outputs = [self._stream.outputs, self._reference.outputs]
        return {"outputs": outputs, "seen": self._seen, "idle_experts": self._idle_experts}

    def restore(self, state: dict[str, Any]) -> None:
        self._idle_experts = state["idle_experts"]
        if not self.is_cached:
            self._stream.outputs, self._reference.outputs = state["outputs"]
            self._seen = state["seen"]

    def run_reference(self, block: int) -> None:
        """While the block is still as the source has it."""
        self._reference_inputs = algorithms.hidden_states(self._reference, block)
        self._reference.advance(block)

    def run(self, block: int | None, schemes: dict[Layer, str]) -> Ranges:
        """Runs the algorithms on a block, then the text through it. None stands for the head."""
        plan, skeleton = self._plan, self._skeleton
        if block is not None and schemes and plan.learning_algorithms:
            algorithms.apply_algorithms(plan, skeleton, block, self._stream, self._reference_inputs)
        attention = [layer for layer in self._attention if layer.block == block]
        if self._stream.outputs:
            self._observe(block, attention)

        learners = [x for x, name in schemes.items() if plan.learning_algorithms or catalog.schemes()[name].static]
        ranges = Ranges(self._tensors("inputs", learners), self._tensors("outputs", attention))
        self._idle_experts += [layer.parent for layer in ranges.lend_to_idle_experts(learners)]
        return ranges

    def share(self) -> None:
        if self._key and not self.is_cached:
            cache.store("ranges", self._key, self._seen)

    def _observe(self, block: int | None, attention: list[Layer]) -> None:
        layers = self._plan.anatomy.layers_in(block)
        present = [x for x in layers if x.role != "other" and self._skeleton.value(f"{x.name}.weight") is not None]
        ranges = Ranges({}, {})
        with ranges.observing(self._skeleton, present, attention):
            if block is None:
                for _ in self._stream.logits():
                    pass
            else:
                self._stream.advance(block)
        for side, seen in (("inputs", ranges.inputs), ("outputs", ranges.outputs)):
            # The one moment in a block at which a GPU is waited for.
            values = torch.stack(list(seen.values())).tolist() if seen else []
            self._seen[side] |= {layer.name: ends for layer, ends in zip(seen, values, strict=True)}

    def _tensors(self, side: str, layers: list[Layer]) -> dict[Layer, torch.Tensor]:
        seen, skeleton = self._seen[side], self._skeleton
        return {
            x: torch.tensor(seen[x.name], dtype=skeleton.dtype, device=skeleton.device)
            for x in layers
            if x.name in seen
        }
