"""Replays a loop of many small operations as one graph on a GPU, where launching each takes longer than running it."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

# Each graph keeps its buffers.
_MOST_GRAPHS = 32


class _Captured(NamedTuple):
    graph: Any
    inputs: list[torch.Tensor]
    outputs: tuple[torch.Tensor, ...]


class Replayed:
    """Calls a function of tensors that never waits for the GPU, and leaves its arguments as they are.

    On a GPU, it is captured for each new set of shapes. Its results then last only until the next call.
    """

    def __init__(self, function: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        self.function = function
        """For shapes that come too seldom to be worth a capture."""
        # The graphs never run at once, so they share their memory.
        self._captured = lru_cache(_MOST_GRAPHS)(partial(_capture, function, cache(torch.cuda.graph_pool_handle)))

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if tensors[0].is_cpu:
            return self.function(*tensors)
        captured = self._captured(tensors[0].device, *((tensor.shape, tensor.dtype) for tensor in tensors))
        for buffer, tensor in zip(captured.inputs, tensors, strict=True):
            buffer.copy_(tensor)
        captured.graph.replay()
        return captured.outputs


def _capture(
    function: Callable[..., tuple[torch.Tensor, ...]],
    pool: Callable[[], Any],
    device: torch.device,
    *kinds: tuple[torch.Size, torch.dtype],
) -> _Captured:
    inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype in kinds]
    # The libraries set a stream up in its first call, which they may not do during a capture.
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_side_stream(device)):
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    # The threads that read ahead go on pinning memory meanwhile.
    with torch.cuda.graph(graph, pool(), _side_stream(device), capture_error_mode="thread_local"):
        outputs = function(*inputs)
    return _Captured(graph, inputs, outputs)


@cache
def _side_stream(device: torch.device) -> Any:
    """torch's own stream for captures stays on whichever GPU captured first."""
    return torch.cuda.Stream(device)
