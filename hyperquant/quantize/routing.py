"""Finds the experts to which the router sends too few calibration tokens for an algorithm to learn from."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from hyperquant.model.layer import Layer
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.runtime.workers import Workers

LEAST_TOKENS = 32


def rarely_chosen_experts(
    skeleton: Skeleton, stream: Stream, block: int, layers: Iterable[Layer], workers: Workers
) -> list[str]:
    """The names of the experts among a loaded block's `layers` that get fewer than LEAST_TOKENS.

    Tokens with the very same activations, such as the opening of every chat, count once.
    """
    first_layers: dict[str, Layer] = {}
    for layer in layers:
        if layer.role == "experts":
            first_layers.setdefault(layer.parent, layer)
    if not first_layers:
        return []
    seen: dict[str, set[float]] = {expert: set() for expert in first_layers}

    with ExitStack() as hooks:
        for expert, layer in first_layers.items():
            hooks.enter_context(skeleton.module(layer).register_forward_pre_hook(partial(_note_tokens, seen[expert])))
        for args, kwargs in stream.calls(block):
            skeleton.blocks[block](*args, **kwargs)
            if min(map(len, seen.values())) >= LEAST_TOKENS:
                break
    for theirs in workers.from_all(seen):
        for expert, tokens in theirs.items():
            seen[expert] = seen[expert] | tokens
    return [expert for expert, tokens in seen.items() if len(tokens) < LEAST_TOKENS]


def _note_tokens(seen: set[float], _linear: Any, args: tuple[torch.Tensor]) -> None:
    if len(seen) < LEAST_TOKENS:
        # A token's sum is enough to tell it from the others.
        seen.update(args[0].sum(-1, dtype=torch.float64).flatten().tolist())
