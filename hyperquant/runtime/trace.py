"""What a model shows on its way through the blocks, beside its predictions."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hyperquant.runtime.stream import hidden_of


@dataclass
class Trace:
    """Is filled block by block, for batches of samples and then for one of single tokens."""

    first_tokens: list[int]
    """That of each sequence, in the order of the batches."""
    first_sizes: list[torch.Tensor] = field(default_factory=list)
    """After each block, the norm of each first token's state, over the median norm of the later tokens'."""
    routing: dict[int, torch.Tensor] = field(default_factory=dict)
    """For each block with experts, a row of those that were chosen for each token of the samples."""

    def see(self, block: int, outputs: list[Any], routing: list[torch.Tensor]) -> None:
        """Takes the block's output for each batch, and its routing for each batch of samples."""
        states = map(hidden_of, outputs)
        norms = [torch.linalg.vector_norm(state.flatten(2), dim=-1, dtype=torch.float32) for state in states]
        usual = torch.cat([of_batch[:, 1:].flatten() for of_batch in norms]).nanmedian()
        self.first_sizes.append(torch.cat([of_batch[:, 0] for of_batch in norms]) / usual)
        if routing:
            self.routing[block] = torch.cat(routing).short()
