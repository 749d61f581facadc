"""Reads tensor values from a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors import safe_open

from hyperquant.model.anatomy import Anatomy, Layer
from hyperquant.model.checkpoint import Checkpoint

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def read_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Views on the mapped files. Their memory is given back once all from one call are dropped."""
    by_file = defaultdict(list)
    for name in names:
        by_file[checkpoint.tensors[name].file].append(name)
    values: dict[str, torch.Tensor] = {}
    for file, in_file in by_file.items():
        with safe_open(checkpoint.path(file), framework="pt") as opened:
            values |= {name: opened.get_tensor(name) for name in in_file}
    return values


def weight_of(layer: Layer, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if layer.part is None:
        return tensors[layer.tensor]
    expert, first_row = layer.part
    return tensors[layer.tensor][expert, first_row : first_row + layer.rows]


def read_by_layer(checkpoint: Checkpoint, names: Iterable[str], layers: Iterable[Layer]) -> dict[str, torch.Tensor]:
    """Like read_tensors, but a tensor of all experts is given as one weight for each of its layers."""
    values = read_tensors(checkpoint, names)
    parts = [layer for layer in layers if layer.part and layer.tensor in values]
    fused = {layer.tensor for layer in parts}
    whole = {name: value for name, value in values.items() if name not in fused}
    return whole | {f"{layer.name}.weight": weight_of(layer, values) for layer in parts}


def read_blocks(checkpoint: Checkpoint, anatomy: Anatomy, start: int, ahead: bool) -> Iterator[dict[str, torch.Tensor]]:
    """With `ahead`, the next block comes off the disk while the caller works on this one."""

    def read(index: int) -> dict[str, torch.Tensor]:
        values = read_by_layer(checkpoint, anatomy.blocks[index], anatomy.layers_in(index))
        return {name: value.clone() for name, value in values.items()} if ahead else values

    indices = range(start, len(anatomy.blocks))
    if not ahead:
        yield from map(read, indices)
        return
    with ThreadPoolExecutor(1) as reader:
        waiting = [reader.submit(read, index) for index in indices[:1]]
        for index in indices:
            waiting += [reader.submit(read, index + 1)] if index + 1 in indices else []
            yield waiting.pop(0).result()
