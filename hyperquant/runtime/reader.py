"""The one reader of a checkpoint's tensor values."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import torch
from safetensors import safe_open

from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint, Merge
from hyperquant.model.files import PICKLED_ADAPTER
from hyperquant.model.identity import Manifest
from hyperquant.model.layer import Layer
from hyperquant.model.names import block_prefix
from hyperquant.model.pieces import Piece
from hyperquant.runtime.devices import CPU, as_numbers
from hyperquant.runtime.merge import merge
from hyperquant.schemes.dequantize import dequantize

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

Values = dict[str, torch.Tensor]
"""Tensors, by name."""

_READERS = 8


def read_tensors(
    checkpoint: Checkpoint, names: Iterable[str], device: torch.device = CPU, fetched: Values | None = None
) -> Values:
    """Returns these tensors on the device. A quantized source's codes go there as they are, and are expanded there.

    On the CPU, plain tensors are views on the mapped files, whose memory is given back once all from one call are
    dropped. Stored tensors that have been `fetched` already are not read again.
    """
    names = list(names)
    if checkpoint.merge:
        return _read_merged(checkpoint, checkpoint.merge, names, device, fetched)
    encoded = {name: checkpoint.encoded_weights[name] for name in names if name in checkpoint.encoded_weights}
    plain = read_stored(checkpoint, [name for name in names if name not in encoded], fetched)
    values = {name: value.to(device, non_blocking=True) for name, value in plain.items()}
    # These have a mapping of their own, so that the plain tensors do not keep the codes in memory.
    stored = read_stored(checkpoint, checkpoint.stored_for(encoded), fetched)
    for name, weight in encoded.items():
        parts = {part: stored[part].to(device, non_blocking=True) for part in weight.parts}
        if len(weight.shape) == 3:
            weight = replace(weight, shape=(len(parts[weight.codes]), *weight.shape[1:]))
        values[name] = dequantize(weight, parts, TORCH_DTYPES[checkpoint.tensors[name].dtype])
    return values


def read_in_turn(
    source: Checkpoint, pieces: Sequence[Piece], device: torch.device, manifest: Manifest | None
) -> Iterator[Values]:
    """Yields each piece's tensors on the device. For a GPU, the next ones are read into pinned memory meanwhile."""

    def mapped(piece: Piece) -> Values:
        if manifest:
            manifest.read_ahead_of(piece.names)
        stored = read_stored(source.parts[-1], source.stored_for(piece.names))
        # An adapter's update is to a whole stack, which is therefore cut only once it is merged.
        return stored if source.merge else part_for(piece, stored)

    def on_the_device(piece: Piece, stored: Values | None) -> Values:
        values = read_tensors(source, piece.names, device, stored)
        return part_for(piece, values) if source.merge else values

    if device.type == "cpu":
        for piece in pieces:
            if piece.experts is None and manifest:
                manifest.read_ahead_of(piece.names)
            yield on_the_device(piece, mapped(piece) if piece.experts else None)
        return

    with ThreadPoolExecutor(_READERS, initializer=torch.cuda.set_device, initargs=(device,)) as readers:

        def fetch(piece: Piece) -> dict[str, Future[torch.Tensor]]:
            return {name: readers.submit(torch.Tensor.pin_memory, value) for name, value in mapped(piece).items()}

        coming = deque(map(fetch, pieces[:1]))
        for number, piece in enumerate(pieces):
            coming.extend(map(fetch, pieces[number + 1 : number + 2]))
            yield on_the_device(piece, {name: it.result() for name, it in coming.popleft().items()})


def part_for(piece: Piece, values: Values) -> Values:
    """Returns the piece's experts, given their whole stacks. Any other piece has its tensors whole."""
    return values if piece.experts is None else {name: value[piece.experts] for name, value in values.items()}


def _read_merged(
    checkpoint: Checkpoint, made_of: Merge, names: list[str], device: torch.device, fetched: Values | None
) -> Values:
    changes = {name: made_of.changes[name] for name in names if name in made_of.changes}
    values = read_tensors(made_of.base, [name for name in names if name not in changes], device, fetched)
    adapter = read_stored(made_of.adapter, set(chain.from_iterable(change.parts for change in changes.values())))
    for name, change in changes.items():
        if change.starts_in_adapter:
            start = adapter[change.start]
        else:
            # With a mapping of its own, the base's tensor leaves memory as soon as it is merged.
            start = read_tensors(made_of.base, [change.start], CPU, fetched)[change.start]
        dtype = TORCH_DTYPES.get(checkpoint.tensors[name].dtype, start.dtype)
        values[name] = merge(start, change, adapter, dtype).to(device)
    return values


def read_stored(checkpoint: Checkpoint, names: Iterable[str], fetched: Values | None = None) -> Values:
    """Returns tensors as the files hold them, as views on those files unless they have been `fetched`."""
    values = {}
    by_file = defaultdict(list)
    for name in names:
        if fetched and name in fetched:
            values[name] = fetched[name]
        else:
            by_file[checkpoint.stored_tensors[name].file].append(name)
    for file, names_in_file in by_file.items():
        if file == PICKLED_ADAPTER:
            pickled = torch.load(checkpoint.path(file), "cpu", weights_only=True, mmap=True)
            values.update({name: pickled[name].detach() for name in names_in_file})
            continue
        with safe_open(checkpoint.path(file), framework="pt") as opened:
            for name in names_in_file:
                values[name] = opened.get_tensor(name)
    return values


def extremes_of(values: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
    """Returns the least and the greatest value in each tensor of floats. Both are NaN if it holds one."""
    rows = {}
    for name, value in values.items():
        if value.is_floating_point() and value.numel():
            comparable = value.to(torch.bfloat16) if value.element_size() == 1 else value
            rows[name] = torch.stack(comparable.aminmax()).double()
    return as_numbers(rows)


def is_sound(value: torch.Tensor, extremes: Sequence[float]) -> bool:
    """Whether a tensor holds no NaN and no infinity. A single number may be infinite, as a mask or a limit is."""
    if value.numel() == 1:
        return not math.isnan(extremes[0])
    return all(map(math.isfinite, extremes))


def weight_of(layer: Layer, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The layer's matrix, which may be part of a tensor of all experts."""
    tensor = tensors[layer.tensor]
    if layer.expert is None or layer.first_row is None:
        return tensor
    matrix = tensor[layer.expert.number - layer.first_expert]
    if layer.is_transposed:
        matrix = matrix.T
    return matrix[layer.first_row : layer.first_row + layer.rows].contiguous()


def by_layer(stored: Values, layers: Iterable[Layer]) -> Values:
    """Returns the tensors with one weight for each of these layers in place of a tensor of all experts."""
    values = dict(stored)
    for layer in layers:
        if layer.is_stacked and layer.tensor in stored:
            values.pop(layer.tensor, None)
            values[layer.weight_name] = weight_of(layer, stored)
        if layer.expert and layer.stacked_bias and layer.stacked_bias in stored:
            values.pop(layer.stacked_bias, None)
            biases = stored[layer.stacked_bias][layer.expert.number - layer.first_expert]
            values[layer.bias_name] = biases[layer.first_row :][: layer.rows].clone()
    return values


def read_block(source: Checkpoint, anatomy: Anatomy, index: int, device: torch.device = CPU) -> Values:
    """One block of the source, with one weight for each layer."""
    return by_layer(read_tensors(source, anatomy.blocks[index], device), anatomy.layers_in(index))


def names_by_block(
    checkpoint: Checkpoint, anatomy: Anatomy, renamed: Mapping[str, str] | None = None
) -> dict[int | None, list[str]]:
    """The names of the tensors of a source or of its export, by the source's blocks. None has those outside them.

    `renamed` has the source's name for each tensor that has another.
    """
    block_of_prefix = {block_prefix(names[0]): index for index, names in enumerate(anatomy.blocks)}
    found: dict[int | None, list[str]] = {block: [] for block in (*block_of_prefix.values(), None)}
    for name in checkpoint.tensors:
        found[block_of_prefix.get(block_prefix((renamed or {}).get(name, name)))].append(name)
    return found
