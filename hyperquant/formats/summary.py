"""What `hyperquant inspect` reports about a model in any format."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hyperquant.model.names import as_pattern


@dataclass(frozen=True)
class TensorGroup:
    """Tensors whose names differ only in their numbers, and that have one type and shape."""

    pattern: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    bytes: int


@dataclass(frozen=True)
class Summary:
    """A model, as far as its headers tell. What they do not state is None."""

    name: str
    format: str
    architecture: str | None
    parameters: int
    layers: int | None
    context: int | None
    embedding_size: int | None
    vocabulary_size: int | None
    quantization: str | None
    bits_per_weight: float
    size_bytes: int
    metadata: dict[str, Any]
    tensors: tuple[TensorGroup, ...]


def in_groups(tensors: Iterable[tuple[str, str, tuple[int, ...], int]]) -> tuple[TensorGroup, ...]:
    """Groups tensors, each given as its name, type, shape and bytes."""
    counts = Counter((as_pattern(name), dtype, shape, size) for name, dtype, shape, size in tensors)
    groups = []
    for (pattern, dtype, shape, size), count in sorted(counts.items()):
        groups.append(TensorGroup(pattern, dtype, shape, count, count * size))
    return tuple(groups)
