"""The processes that share one job, and the ways in which they exchange what they have found.

All of them run the same code, and must make the same exchanges in the same order. The first one writes every file.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from io import BytesIO
from typing import Any, TypeVar

import torch
from torch import distributed

from hyperquant.runtime.devices import to_bytes

Value = TypeVar("Value")
Key = TypeVar("Key", bound=Hashable)

# The workers meet before each exchange between GPUs, so only one that ends in the midst of it can use this up.
_LONGEST_WAIT_FOR_A_GPU = timedelta(minutes=20)


class WorkerLost(Exception):
    """An exchange has failed, since another worker has ended."""


@dataclass(frozen=True)
class Workers:
    """One worker's view of them all. A worker that is alone exchanges nothing, and needs no process group."""

    rank: int = 0
    count: int = 1
    gpu_group: Any = None
    """The process group for tensors on GPUs. All else goes through the default group, which is gloo's."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def on(self, device: torch.device) -> Iterator["Workers"]:
        """These workers, able to exchange tensors on their devices. All of them must enter and leave it together."""
        if device.type != "cuda":
            yield self
            return
        # On ROCm, that is RCCL. The group lasts only this long, since closing one can wait for every member.
        group = _exchange(distributed.new_group, backend="nccl", timeout=_LONGEST_WAIT_FOR_A_GPU)
        try:
            yield replace(self, gpu_group=group)
        except BaseException:
            group.abort()
            raise
        finally:
            distributed.destroy_process_group(group)

    def from_all(self, value: Value) -> list[Value]:
        """Every worker's value, in the order of their ranks."""
        if self.count == 1:
            return [value]
        packed: list[Any] = [None] * self.count
        _exchange(distributed.all_gather_object, packed, to_bytes(value))
        return [_unpack(data) for data in packed]

    def to_first(self, value: Value) -> list[Value]:
        """The same for the first worker, with the others' tensors on the CPU. The others get an empty list."""
        if self.count == 1:
            return [value]
        if not self.is_first:
            _exchange(distributed.gather_object, to_bytes(value))
            return []
        packed: list[Any] = [None] * self.count
        _exchange(distributed.gather_object, None, packed)
        return [value, *map(_unpack, packed[1:])]

    def from_first(self, find: Callable[[], Value]) -> Value:
        """What `find` returns to the first worker, which alone calls it. The others get its tensors on the CPU."""
        if self.count == 1:
            return find()
        if self.is_first:
            value = find()
            _exchange(distributed.broadcast_object_list, [to_bytes(value)])
            return value
        packed: list[Any] = [None]
        _exchange(distributed.broadcast_object_list, packed)
        received: Value = _unpack(packed[0])
        return received

    def add_up(self, tensors: Mapping[Key, torch.Tensor], device: torch.device) -> dict[Key, torch.Tensor]:
        """Each FP32 tensor's sum over all workers, which may overwrite it. A worker that lacks a key adds zeros."""
        if self.count == 1:
            return dict(tensors)
        shapes: dict[Key, torch.Size] = {}
        for theirs in self.from_all({key: tensor.shape for key, tensor in tensors.items()}):
            shapes |= theirs
        sums = {}
        for key, shape in shapes.items():
            if key in tensors:
                sums[key] = tensors[key].contiguous()
            else:
                sums[key] = torch.zeros(shape, device=device)
        self._meet()
        for total in sums.values():
            _exchange(distributed.all_reduce, total, group=self.gpu_group)
        return sums

    def copy_from(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as the worker of this rank has it. All must have one of its shape and type."""
        if self.count == 1:
            return tensor
        # The others' may be a view on the source's file.
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self._meet()
        _exchange(distributed.broadcast, copy, rank, group=self.gpu_group)
        return copy

    def _meet(self) -> None:
        """NCCL waits in silence for a worker that has ended, as for want of memory, where gloo fails at once."""
        if self.gpu_group is not None:
            _exchange(distributed.all_reduce, torch.zeros(1))


ALONE = Workers()


def _exchange(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return call(*arguments, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no type of its own for a connection that was lost.
        raise WorkerLost from error


def _unpack(data: bytes) -> Any:
    """Plain pickling cannot read FP8 tensors back, and would put a tensor on its sender's GPU."""
    return torch.load(BytesIO(data), "cpu", weights_only=False)
