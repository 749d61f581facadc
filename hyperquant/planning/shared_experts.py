"""Compares each block's shared experts with its routed ones. An engine may run them all as one layer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hyperquant.model.family import SharedExperts
from hyperquant.model.layer import Layer


def differences(layers: Iterable[Layer], schemes: Mapping[Layer, str]) -> Iterator[tuple[str, SharedExperts]]:
    """Yields each block, or the draft head, whose shared experts are not quantized as its routed ones are, and how."""
    routed = {}
    shared = defaultdict(set)
    for layer in layers:
        place = "the draft head" if layer.in_draft else f"block {layer.block}"
        if layer.part == "experts":
            routed[place] = schemes.get(layer)
        elif layer.part == "shared_experts":
            shared[place].add(schemes.get(layer))

    for place, used in shared.items():
        scheme = routed.get(place)
        if used == {None} and scheme:
            yield place, "excluded"
        if None in used and len(used) > 1:
            yield place, "partly excluded"
        if used - {None, scheme}:
            yield place, "in another scheme" if scheme else "quantized alone"
