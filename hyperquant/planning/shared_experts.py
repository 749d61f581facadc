"""Compares each block's shared experts with its routed ones. An engine may run them all as one layer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hyperquant.model.family import SharedExperts
from hyperquant.model.layer import Layer


def differences(layers: Iterable[Layer], schemes: Mapping[Layer, str]) -> Iterator[tuple[int | None, SharedExperts]]:
    """Yields each block whose shared experts are not quantized as its routed ones are, with how they differ."""
    routed = {}
    shared = defaultdict(set)
    for layer in layers:
        if layer.role == "experts":
            routed[layer.block] = schemes.get(layer)
        elif layer.role == "shared_experts":
            shared[layer.block].add(schemes.get(layer))

    for block, used in shared.items():
        scheme = routed.get(block)
        if used == {None} and scheme:
            yield block, "excluded"
        if None in used and len(used) > 1:
            yield block, "partly excluded"
        if used - {None, scheme}:
            yield block, "in another scheme" if scheme else "quantized alone"
