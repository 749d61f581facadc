"""Finds the base's tensor for a name in an adapter. transformers renames tensors as it loads them, and peft follows."""

import re
from collections import defaultdict

from hyperquant.core.conf import read_conf
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.names import common_name


class Places:
    """The base's tensors and its `head`, which a tied base need not store, under any of their spellings."""

    def __init__(self, base: Checkpoint, head: str) -> None:
        known = read_conf("adapters")
        spellings = known["spellings_by_model_type"].get(base.model_type, {}) | known["spellings"]
        self._spellings = [(re.compile(pattern), common) for pattern, common in spellings.items()]
        self._names = {*base.tensors, head}
        self._by_spelling = defaultdict(list)
        for name in self._names:
            self._by_spelling[self._spelled(name)].append(name)

    def find(self, name: str) -> str | None:
        """The name of the tensor in the base, or None unless exactly one is meant."""
        if name in self._names:
            return name
        found = self._by_spelling.get(self._spelled(name), [])
        if len(found) == 1:
            return found[0]
        return None

    def of_each_expert(self, experts: str, leaf: str) -> list[str]:
        """In a base that stores its experts one by one, each expert's weight for this layer."""
        weights: list[str] = []
        while True:
            weight = self.find(f"{experts}.{len(weights)}.{leaf}.weight")
            if weight is None:
                return weights
            weights.append(weight)

    def _spelled(self, name: str) -> str:
        for pattern, common in self._spellings:
            name = pattern.sub(common, name)
        return common_name(name)
