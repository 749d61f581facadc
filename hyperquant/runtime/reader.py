"""The one reader of a checkpoint's tensor values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors import safe_open

from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint, Merge
from hyperquant.model.files import PICKLED_ADAPTER
from hyperquant.model.layer import Layer
from hyperquant.runtime.expand import expand
from hyperquant.runtime.merge import merge

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

Values = dict[str, torch.Tensor]
"""Tensors, by name."""


def read_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> Values:
    """Views on the mapped files, but for weights that are expanded, or merged with an adapter, into memory.

    Their memory is given back once all from one call are dropped.
    """
    if checkpoint.merge:
        return _read_merged(checkpoint, checkpoint.merge, list(names))
    encoded = checkpoint.encoded_weights
    plain = []
    weights = {}
    parts = []
    for name in names:
        if name in encoded:
            weights[name] = encoded[name]
            parts += encoded[name].parts
        else:
            plain.append(name)

    values = _read_stored(checkpoint, plain)
    # These have a mapping of their own, so that the plain tensors do not keep the codes in memory.
    stored = _read_stored(checkpoint, parts)
    for name, weight in weights.items():
        values[name] = expand(weight, stored, TORCH_DTYPES[checkpoint.tensors[name].dtype])
    return values


def _read_merged(checkpoint: Checkpoint, made_of: Merge, names: list[str]) -> Values:
    changes = {name: made_of.changes[name] for name in names if name in made_of.changes}
    values = read_tensors(made_of.base, [name for name in names if name not in changes])
    parts = set()
    for change in changes.values():
        parts.update(change.parts)
    adapter = _read_stored(made_of.adapter, parts)
    for name, change in changes.items():
        if change.starts_in_adapter:
            start = adapter[change.start]
        else:
            # With a mapping of its own, the base's tensor leaves memory as soon as it is merged.
            start = read_tensors(made_of.base, [change.start])[change.start]
        values[name] = merge(start, change, adapter, TORCH_DTYPES.get(checkpoint.tensors[name].dtype, start.dtype))
    return values


def _read_stored(checkpoint: Checkpoint, names: Iterable[str]) -> Values:
    by_file = defaultdict(list)
    for name in names:
        by_file[checkpoint.stored_tensors[name].file].append(name)
    values = {}
    for file, names_in_file in by_file.items():
        if file == PICKLED_ADAPTER:
            pickled = torch.load(checkpoint.path(file), "cpu", weights_only=True, mmap=True)
            values.update({name: pickled[name].detach() for name in names_in_file})
            continue
        with safe_open(checkpoint.path(file), framework="pt") as opened:
            for name in names_in_file:
                values[name] = opened.get_tensor(name)
    return values


def is_sound(value: torch.Tensor) -> bool:
    """Whether a tensor holds no NaN and no infinity. A single number may be infinite, as a mask or a limit is."""
    if not value.is_floating_point() or value.numel() == 0:
        return True
    if value.numel() == 1:
        return not math.isnan(value.float())
    if value.element_size() == 1:
        value = value.to(torch.bfloat16)
    least, greatest = value.aminmax()
    return math.isfinite(least) and math.isfinite(greatest)


def weight_of(layer: Layer, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The layer's matrix, which may be part of a tensor of all experts."""
    tensor = tensors[layer.tensor]
    if layer.expert is None or layer.first_row is None:
        return tensor
    matrix = tensor[layer.expert.number]
    if layer.is_transposed:
        matrix = matrix.T
    return matrix[layer.first_row : layer.first_row + layer.rows].contiguous()


def read_by_layer(checkpoint: Checkpoint, names: Iterable[str], layers: Iterable[Layer]) -> Values:
    """Like read_tensors, but a tensor of all experts is given as one weight for each of its layers."""
    stored = read_tensors(checkpoint, names)
    values = dict(stored)
    for layer in layers:
        if layer.is_stacked and layer.tensor in stored:
            values.pop(layer.tensor, None)
            values[layer.weight_name] = weight_of(layer, stored)
        if layer.expert and layer.stacked_bias and layer.stacked_bias in stored:
            values.pop(layer.stacked_bias, None)
            biases = stored[layer.stacked_bias][layer.expert.number]
            values[layer.bias_name] = biases[layer.first_row :][: layer.rows].clone()
    return values


def read_block(source: Checkpoint, anatomy: Anatomy, index: int) -> Values:
    """One block of the source, with one weight for each layer."""
    return read_by_layer(source, anatomy.blocks[index], anatomy.layers_in(index))


def read_blocks(source: Checkpoint, anatomy: Anatomy, start: int, ahead: bool) -> Iterator[Values]:
    """Yields each block from `start` on. With `ahead`, the next comes off the disk while the caller works."""
    indices = range(start, len(anatomy.blocks))
    if not ahead or not indices:
        for index in indices:
            yield read_block(source, anatomy, index)
        return

    def read_into_memory(index: int) -> Values:
        values = read_block(source, anatomy, index)
        for name in values:
            values[name] = values[name].clone()
        return values

    with ThreadPoolExecutor(1) as reader:
        waiting = [reader.submit(read_into_memory, start)]
        for index in indices:
            if index + 1 in indices:
                waiting.append(reader.submit(read_into_memory, index + 1))
            yield waiting.pop(0).result()
