"""How the work on a block is divided: samples and layers among the workers, and experts into groups that fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.core.memory import available_memory
from hyperquant.model.layer import Layer
from hyperquant.planning.memory import MOST_BYTES_FOR_A_GROUP, statistics_bytes
from hyperquant.planning.plan import Plan
from hyperquant.quantize.fisher import Matrix
from hyperquant.runtime.stream import each_sample, joined
from hyperquant.runtime.workers import Workers
from hyperquant.text.tokens import Sample

_WEIGHTS_IN_A_CPUS_CACHE = 1 << 22
# A solver holds about sixteen copies of its weights, in FP32.
_BYTES_FOR_SOLVING_A_WEIGHT = 64
_SHARE_FOR_SOLVING = 1 / 8


class SampleShare:
    """One worker's part of some batches. What is stored is always whole, so any number of workers can go on from it.

    A batch is cut only if `may_cut` and those of its length do not go round evenly, since it can change a last bit.
    """

    def __init__(self, batches: list[list[Sample]], workers: Workers, may_cut: bool) -> None:
        self._workers = workers
        self._parts: list[tuple[int, slice]] = []
        # Each whole batch goes to the worker with the fewest tokens so far. Those left over are split by sample.
        tokens = [0] * workers.count
        to_come = Counter(len(batch[0]) for batch in batches)
        leftover = {length: count % workers.count for length, count in to_come.items()}
        for number, batch in enumerate(batches):
            length = len(batch[0])
            to_come[length] -= 1
            if may_cut and to_come[length] < leftover[length]:
                start = len(batch) * workers.rank // workers.count
                end = len(batch) * (workers.rank + 1) // workers.count
                if start < end:
                    self._parts.append((number, slice(start, end)))
            else:
                rank = tokens.index(min(tokens))
                tokens[rank] += sum(map(len, batch))
                if rank == workers.rank:
                    self._parts.append((number, slice(None)))
        self.batches = [batches[number][samples] for number, samples in self._parts]

    def take(self, whole: list[Any], device: torch.device) -> list[Any]:
        """This worker's part of values for every batch, whose tensors have a row for each sample."""
        return [_rows_of(whole[number], samples, device) for number, samples in self._parts]

    def join(self, parts: list[Any]) -> list[Any]:
        """Undoes `take`, for the first worker. The others get an empty list."""
        if self._workers.count == 1:
            return parts
        pieces = defaultdict(list)
        for theirs in self._workers.to_first(list(zip(self._parts, parts, strict=True))):
            for (number, _), part in theirs:
                pieces[number].append(tree_map_only(torch.Tensor, torch.Tensor.cpu, part))
        return [tree_map(joined, *pieces[number]) for number in sorted(pieces)]


def regrouped(values: list[Any], sizes: list[int], new_sizes: list[int]) -> list[Any]:
    """Values for batches of so many samples each, as those for batches of the same samples in the `new_sizes`."""
    if sizes == new_sizes or not values:
        return values
    each = each_sample(values, sizes)
    return [tree_map(joined, *islice(each, size)) for size in new_sizes]


def _rows_of(value: Any, samples: slice, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[samples].to(device), value)


def owners_of(schemes: Mapping[Layer, str], workers: Workers) -> dict[Layer, int]:
    """The rank of the worker that solves and packs each layer. Layers that may share a scale stay together."""
    units: dict[Any, list[Layer]] = defaultdict(list)
    for layer, name in schemes.items():
        scheme = catalog.schemes().get(name)
        # In two stages of scales, all of a block's experts have one scale for their inputs.
        if layer.expert and not (scheme and scheme.two_stage):
            units[layer.parent].append(layer)
        else:
            units[layer.fused_group or layer].append(layer)

    owners = {}
    loads = [0] * workers.count
    for unit in sorted(units.values(), key=_work_on, reverse=True):
        # The first worker also writes the files, so it is the last to be given more.
        rank = min(reversed(range(workers.count)), key=loads.__getitem__)
        loads[rank] += _work_on(unit)
        owners.update(dict.fromkeys(unit, rank))
    return owners


def _work_on(layers: list[Layer]) -> int:
    """Roughly: rounding the weights, and factoring a Hessian."""
    return sum(layer.elements for layer in layers) + layers[0].columns ** 2


def in_groups(plan: Plan, layers: list[Layer], workers: Workers, device: torch.device) -> list[list[Layer]]:
    """The layers, in groups whose Hessians or Fisher factors fit the free memory. Each group costs a pass.

    The layers outside the experts come last, so that the experts see the same inputs however they are grouped.
    """
    experts = defaultdict(list)
    others = []
    for layer in layers:
        if layer.expert:
            experts[layer.parent].append(layer)
        else:
            others.append(layer)
    if not experts or plan.unshared_part:
        return [list(layers)]

    # Each worker has a GPU to itself, but they may all share the main memory.
    sharing = workers.count if device.type == "cpu" else 1
    room = min(MOST_BYTES_FOR_A_GROUP, *workers.from_all(free_bytes(device) // (2 * sharing)))
    groups: list[list[Layer]] = [[]]
    used = 0
    for unit in (*experts.values(), others):
        needed = statistics_bytes(plan, unit)
        if groups[-1] and used + needed > room:
            groups.append([])
            used = 0
        groups[-1] += unit
        used += needed
    return groups


def free_bytes(device: torch.device) -> int:
    """The memory that this process could still take on the device."""
    if device.type == "cuda":
        held_but_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_but_unused
    return available_memory()


def side_by_side(
    matrices: Iterable[Matrix], schemes: Mapping[Any, Scheme], device: torch.device
) -> Iterator[tuple[Scheme, list[Matrix]]]:
    """Yields the matrices in batches of one scheme and shape, each enough for a solver to fill a GPU or a CPU's cache.

    `schemes` has that of each linear layer.
    """
    by_shape = defaultdict(list)
    for matrix in matrices:
        rows = sum(linear.out_features for linear in matrix)
        by_shape[schemes[matrix[0]], rows, matrix[0].in_features].append(matrix)
    weights = _WEIGHTS_IN_A_CPUS_CACHE
    if device.type == "cuda":
        # It does not go by the free memory, since the last bits of a product depend on how many are taken together.
        weights = int(_SHARE_FOR_SOLVING * torch.cuda.mem_get_info(device)[1]) // _BYTES_FOR_SOLVING_A_WEIGHT
    for (scheme, rows, columns), alike in by_shape.items():
        at_once = max(1, weights // (columns * max(rows, columns)))
        for start in range(0, len(alike), at_once):
            yield scheme, alike[start : start + at_once]
