"""The second moments of a block's layer inputs, from one pass. Layers that read one tensor share theirs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch


def observe_moments(linears: Iterable[Any], run_block: Callable[[], None], whole: bool) -> dict[Any, torch.Tensor]:
    """XᵀX for each layer that saw a token or, unless `whole`, its diagonal."""
    moments: dict[Any, torch.Tensor] = {}
    last_input = last_reader = None

    def note_input(linear: Any, args: tuple[torch.Tensor]) -> None:
        nonlocal last_input, last_reader
        if args[0] is last_input:
            moments[linear] = moments[last_reader]
            return
        last_input, last_reader = args[0], linear
        tokens = last_input.reshape(-1, linear.in_features).float()
        if linear not in moments:
            moments[linear] = tokens.new_zeros((linear.in_features,) * (1 + whole))
        if whole:
            moments[linear].addmm_(tokens.T, tokens)
        else:
            moments[linear] += tokens.square().sum(0)

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(note_input))
        run_block()
    return moments
