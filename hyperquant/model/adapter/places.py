"""Finds where in the base an adapter's update belongs: in a tensor, or in a part of all experts' parameter.

transformers renames and stacks tensors as it loads them, and peft follows.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from hyperquant.core.conf import read_conf
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.change import ExpertShare
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.names import common_name


@dataclass(frozen=True)
class FusedExperts:
    """One parameter of all experts, as peft sees it, and the base's tensors that it is made of."""

    name: str
    count: int
    inputs: int
    outputs: int
    shares: dict[str, ExpertShare]


class Places:
    """The base's tensors and its `head`, which a tied base need not store, under any of their spellings.

    A base stores its experts one by one, or stacked, and then perhaps transposed.
    """

    def __init__(self, base: Checkpoint, anatomy: Anatomy, head: str) -> None:
        known = read_conf("adapters")
        spellings = known["spellings_by_model_type"].get(base.model_type, {}) | known["spellings"]
        self._spellings = [(re.compile(pattern), common) for pattern, common in spellings.items()]
        self._tensors = base.tensors
        self._names = {*base.tensors, head}
        self._by_spelling = defaultdict(list)
        for name in self._names:
            self._by_spelling[self._spelled(name)].append(name)
        self._transposed: set[str] = set()
        if base.model_type not in known["experts_taken_for_plain"]:
            self._transposed = {layer.tensor for layer in anatomy.layers if layer.is_transposed}

    def find(self, name: str) -> str | None:
        """The name of the tensor in the base, or None unless exactly one is meant."""
        if name in self._names:
            return name
        found = self._by_spelling.get(self._spelled(name), [])
        return found[0] if len(found) == 1 else None

    def parameters_of(self, module: str) -> list[FusedExperts]:
        """The module's parameters of all experts, in the order in which peft wraps them."""
        found = []
        taken: set[str] = set()
        for parameter, leaves in read_conf("adapters")["fused_experts"].items():
            name = f"{module}.{parameter}"
            fused = self._stacked(name) or self._one_by_one(name, module, leaves)
            # Beside a gate, the up projection is no parameter of its own.
            if fused and taken.isdisjoint(fused.shares):
                found.append(fused)
                taken.update(fused.shares)
        return found

    def _spelled(self, name: str) -> str:
        for pattern, common in self._spellings:
            name = pattern.sub(common, name)
        return common_name(name)

    def _stacked(self, name: str) -> FusedExperts | None:
        stack = self.find(name)
        if stack not in self._tensors or len(self._tensors[stack].shape) != 3:
            return None
        count, outputs, inputs = self._tensors[stack].shape
        is_transposed = stack in self._transposed
        if is_transposed:
            outputs, inputs = inputs, outputs
        return FusedExperts(name, count, inputs, outputs, {stack: ExpertShare(count, is_transposed=is_transposed)})

    def _one_by_one(self, name: str, module: str, leaves: list[str]) -> FusedExperts | None:
        shares = {}
        outputs = 0
        for leaf in leaves:
            weights: list[str] = []
            while weight := self.find(f"{module}.{len(weights)}.{leaf}.weight"):
                weights.append(weight)
            if not weights:
                return None
            for number, weight in enumerate(weights):
                shares[weight] = ExpertShare(len(weights), number, first_row=outputs)
            rows, inputs = self._tensors[weights[0]].shape
            outputs += rows
        return FusedExperts(name, len(weights), inputs, outputs, shares)
