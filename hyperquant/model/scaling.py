"""The places in a block where a factor for each channel can move from one module into the layers that read it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from hyperquant.model.layer import Layer


@dataclass(frozen=True)
class ScalingGroup:
    """A module, and all the layers that read its output. A factor can move from the one to the others."""

    feeder: Layer | str
    """A linear layer, or the name of a norm inside the block."""
    readers: tuple[Layer, ...]


def scaling_groups(layers: list[Layer], schemes: Mapping[Layer, str]) -> list[ScalingGroup]:
    """The groups among one block's `layers` that smoothing may change: first the norms', then those inside a part.

    `schemes` holds the layers that may change. A group with any other layer is left out, so that what is excluded
    stays as it is.
    """
    readers_by_norm = defaultdict(list)
    for layer in sorted(layers, key=_running_order):
        if layer.function.norm:
            readers_by_norm[layer.function.norm].append(layer)
    groups = []
    for norm, readers in readers_by_norm.items():
        if _can_share_factors(readers, schemes):
            groups.append(ScalingGroup(norm, tuple(readers)))

    changing = [layer for layer in layers if layer in schemes]
    by_place = {(layer.parent, layer.projection): layer for layer in changing}
    for layer in changing:
        if layer.function.fed_by and (layer.parent, layer.function.fed_by) in by_place:
            groups.append(ScalingGroup(by_place[layer.parent, layer.function.fed_by], (layer,)))
    return groups


def _running_order(layer: Layer) -> tuple[bool, bool]:
    return not layer.in_mixer, not layer.function.reads_residual


def _can_share_factors(readers: list[Layer], schemes: Mapping[Layer, str]) -> bool:
    """They must have one scheme and see the same tokens, which rules out a router and experts."""
    kinds = set()
    for layer in readers:
        if layer not in schemes or layer.role == "experts":
            return False
        kinds.add(schemes[layer])
    return len(kinds) == 1
