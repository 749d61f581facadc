"""Cuts a model into pieces of bounded size. A job reads a piece at a time, and writes each one as a shard."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain

from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer

_SMALLEST_LIMIT = 512 << 20
_LARGEST_LIMIT = 2048 << 20
_PIECES_OF_A_LARGE_MODEL = 512


@dataclass(frozen=True, eq=False)
class Piece:
    """Some of the source's tensors, with the layers that they hold."""

    block: int | None
    """None is for those outside the blocks."""
    names: tuple[str, ...]
    layers: tuple[Layer, ...]


def piece_limit(source: Checkpoint) -> int:
    """The most bytes of expanded weights in a piece. It grows with the model, which would else have too many files."""
    return min(max(source.tensor_bytes // _PIECES_OF_A_LARGE_MODEL, _SMALLEST_LIMIT), _LARGEST_LIMIT)


def pieces_of(source: Checkpoint, anatomy: Anatomy, block: int | None) -> list[Piece]:
    """Cuts a block, or for None all that lies outside the blocks. What must stay together may exceed the limit."""
    layers_of = defaultdict(list)
    unit_of: dict[str | None, Hashable] = {}
    for layer in anatomy.layers_in(block):
        layers_of[layer.tensor].append(layer)
        # Fused layers may share a scale, and a block's stacks of experts are split all together or not at all.
        if layer.expert and layer.is_stacked:
            unit_of[layer.tensor] = unit_of[layer.stacked_bias] = layer.expert.module
        elif layer.role == "head" and source.is_tied:
            unit_of[layer.tensor] = anatomy.embedding
        else:
            unit_of[layer.tensor] = layer.fused_matrix or layer.tensor
    units = defaultdict(list)
    for name in anatomy.outside if block is None else anatomy.blocks[block]:
        units[unit_of.get(name, name)].append(name)

    groups: list[list[str]] = [[]]
    room = piece_limit(source)
    for unit in units.values():
        size = sum(source.tensors[name].bytes for name in unit)
        if groups[-1] and size > room:
            groups.append([])
            room = piece_limit(source)
        groups[-1] += unit
        room -= size
    return [Piece(block, tuple(names), tuple(layer for name in names for layer in layers_of[name])) for names in groups]


def as_one(pieces: Sequence[Piece]) -> Piece:
    """Joins the pieces of one block, for work that needs all of it."""
    names = chain.from_iterable(piece.names for piece in pieces)
    layers = chain.from_iterable(piece.layers for piece in pieces)
    return Piece(pieces[0].block, tuple(names), tuple(layers))
