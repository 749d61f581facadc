"""Cuts a model into pieces of bounded size. A job reads a piece at a time, and writes each one as a shard."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.model.names import norm_tensor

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
    experts: slice | None = None
    """If its tensors are stacks of experts, of which it has only some: which."""

    def bytes_in(self, source: Checkpoint) -> int:
        """The size of its tensors, once they are decoded."""
        tensors = [source.tensors[name] for name in self.names]
        if self.experts is None:
            return sum(tensor.bytes for tensor in tensors)
        return sum(tensor.bytes // tensor.shape[0] * (self.experts.stop - self.experts.start) for tensor in tensors)


def piece_limit(source: Checkpoint) -> int:
    """The most bytes of expanded weights in a piece. It grows with the model, which would else have too many files."""
    return min(max(source.tensor_bytes // _PIECES_OF_A_LARGE_MODEL, _SMALLEST_LIMIT), _LARGEST_LIMIT)


def pieces_of(source: Checkpoint, anatomy: Anatomy, block: int | None, quantized: Container[Layer] = ()) -> list[Piece]:
    """Cuts a block, or for None all that lies outside the blocks. What must stay together may exceed the limit.

    Stacks of experts are cut only if they are `quantized`, since an export then has a tensor for each expert.
    """
    layers_of = defaultdict(list)
    unit_of: dict[str | None, Hashable] = {}
    for layer in anatomy.layers_in(block):
        layers_of[layer.tensor].append(layer)
        # Fused layers may share a scale, and a block's stacks of experts are split all together or not at all.
        if layer.expert and layer.is_stacked:
            unit_of[layer.tensor] = unit_of[layer.stacked_bias] = layer.expert.module
        elif layer.role == "head" and source.is_tied:
            unit_of[layer.tensor] = anatomy.embedding
        elif layer.role == "router" and layer.function.norm:
            # The two are verified together.
            unit_of[layer.tensor] = norm_tensor(layer.name, layer.function.norm)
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
    pieces: list[Piece] = []
    for names in groups:
        piece = Piece(block, tuple(names), tuple(layer for name in names for layer in layers_of[name]))
        is_stacks = all(layer.is_stacked and layer in quantized for layer in piece.layers)
        if piece.layers and is_stacks and len({unit_of.get(name, name) for name in names}) == 1:
            pieces += _by_experts(piece, source)
        else:
            pieces.append(piece)
    return pieces


def _by_experts(stacks: Piece, source: Checkpoint) -> Iterator[Piece]:
    count = source.tensors[stacks.layers[0].tensor].shape[0]
    at_once = max(1, count * piece_limit(source) // stacks.bytes_in(source))
    if at_once >= count:
        yield stacks
        return
    for first in range(0, count, at_once):
        numbers = range(count)[first : first + at_once]
        layers = [layer for layer in stacks.layers if layer.expert and layer.expert.number in numbers]
        part = slice(numbers.start, numbers.stop)
        yield Piece(stacks.block, stacks.names, tuple(replace(layer, first_expert=first) for layer in layers), part)


def as_one(pieces: Sequence[Piece]) -> Piece:
    """Joins the pieces of one block, for work that needs all of it."""
    names = dict.fromkeys(chain.from_iterable(piece.names for piece in pieces))
    layers = chain.from_iterable(piece.layers for piece in pieces)
    in_whole_stacks = (replace(layer, first_expert=0) if layer.first_expert else layer for layer in layers)
    return Piece(pieces[0].block, tuple(names), tuple(in_whole_stacks))
