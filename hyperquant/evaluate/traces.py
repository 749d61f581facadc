"""Compares two models' traces: whether attention sinks still form, and whether routers choose the same experts."""

import torch

from hyperquant.core.result import Rerouted, Sinks
from hyperquant.runtime.trace import Trace

# A first token is a sink if some block makes its state this many times as large as a usual token's.
_LEAST_SIZE_OF_A_SINK = 10
_LEAST_SHARE_KEPT = 0.5


def sinks(source: Trace, export: Trace, usual_openers: list[int]) -> Sinks:
    """Counts the different first tokens that are sinks in the source, and those that are none in the export."""
    in_source, in_export = (torch.stack(trace.first_sizes).amax(0).tolist() for trace in (source, export))
    formed, lost = set(), set()
    for token, size, exported_size in zip(source.first_tokens, in_source, in_export, strict=True):
        if size >= _LEAST_SIZE_OF_A_SINK:
            formed.add(token)
            if exported_size < _LEAST_SHARE_KEPT * size:
                lost.add(token)
    return Sinks(
        tried=len(set(source.first_tokens)),
        formed=len(formed),
        lost=len(lost),
        lost_in_most_prompts=not lost.isdisjoint(usual_openers),
    )


def rerouted(source: Trace, export: Trace) -> tuple[Rerouted, ...]:
    """For each block with experts, the share of the source's choices of an expert that the export does not make."""
    blocks = []
    for block, chosen in source.routing.items():
        is_kept = (chosen[:, :, None] == export.routing[block][:, None, :]).any(-1)
        blocks.append(Rerouted(block=block, share=int((~is_kept).sum()) / max(is_kept.numel(), 1)))
    return tuple(blocks)
