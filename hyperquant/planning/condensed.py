"""Lets one expert's layer stand for all that are like it, so that rules and sizes are worked out once for them all."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from hyperquant.core.errors import some
from hyperquant.model.layer import Layer
from hyperquant.planning.selection import Selection


def condensed_layers(layers: Iterable[Layer], selection: Selection | None = None) -> tuple[Layer, ...]:
    """The layers in their order, with only the first of a block's alike experts. Its `copies` counts them all.

    Experts' layers are alike if they differ only in their number, and the selection treats them the same.
    """
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.expert is None:
            groups[layer.name].append(layer)
            continue
        treatment = None
        if selection:
            treatment = selection.schemes.get(layer) or layer in selection.excluded
        # A name's length counts towards the size of a file's header.
        kind = (layer.expert.module, layer.expert.leaf, layer.rows, layer.columns, len(layer.name))
        groups[kind, treatment].append(layer)

    condensed = []
    for group in groups.values():
        if len(group) == 1:
            condensed.append(group[0])
        else:
            condensed.append(replace(group[0], copies=sum(layer.copies for layer in group)))
    return tuple(condensed)


def selection_among(layers: Iterable[Layer], selection: Selection) -> Selection:
    """The selection for these condensed layers alone."""
    schemes = {}
    excluded = set()
    for layer in layers:
        if layer in selection.schemes:
            schemes[layer] = selection.schemes[layer]
        if layer in selection.excluded:
            excluded.add(layer)
    return replace(selection, schemes=schemes, excluded=frozenset(excluded))


def weights_in(layers: Iterable[Layer]) -> int:
    """The number of weights in these layers, and in all that they stand for."""
    return sum(layer.copies * layer.elements for layer in layers)


def name_one_of(layers: Iterable[Layer]) -> str:
    """For a message: the first layer's name, and how many more these layers stand for."""
    names = []
    for layer in layers:
        names += [layer.name] * layer.copies
    return some(names, 1)
