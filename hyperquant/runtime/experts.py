"""A block's experts as separate linear layers. transformers stacks them, and a stack cannot be quantized in parts."""

from typing import Any

import torch
from torch import nn

from hyperquant.model.names import usual_leaf

_GATE = usual_leaf("experts", "gate")
_UP = usual_leaf("experts", "up")
_DOWN = usual_leaf("experts", "down")


def split_stacked_experts(model: Any) -> None:
    """Replaces each module of stacked experts in a model that has no weights yet."""
    for name, module in list(model.named_modules()):
        if isinstance(getattr(module, _DOWN, None), nn.Parameter):
            model.set_submodule(name, _Experts(module))


class _Experts(nn.Module):
    """Each expert is a child, named by its number."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        down = getattr(stacked, _DOWN)
        self.num_experts, width, inner = down.shape
        if getattr(stacked, "is_transposed", False):
            width, inner = inner, width
        self._has_gate = hasattr(stacked, usual_leaf("experts", "gate_up"))
        has_bias = hasattr(stacked, f"{_DOWN}_bias")
        # A bound method, since the stack must not become a child.
        self._gate = getattr(stacked, "_apply_gate", self._usual_gate)
        self._activation = getattr(stacked, "act_fn", nn.Identity())

        shapes = {_GATE: (width, inner), _UP: (width, inner), _DOWN: (inner, width)}
        if not self._has_gate:
            del shapes[_GATE]
        for number in range(self.num_experts):
            expert = nn.Module()
            for leaf, (columns, rows) in shapes.items():
                expert.add_module(leaf, nn.Linear(columns, rows, has_bias, device="meta", dtype=down.dtype))
            self.add_module(str(number), expert)

    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        """Sorting all tokens by their expert means waiting for the GPU once, and not for each expert."""
        chosen, order = top_k_index.T.flatten().sort(stable=True)
        ends = torch.searchsorted(chosen, torch.arange(1, self.num_experts + 1, device=chosen.device)).tolist()
        tokens_by_expert = (order % len(hidden)).tensor_split(ends)
        shares_by_expert = top_k_weights.T.flatten()[order].tensor_split(ends)
        output = torch.zeros_like(hidden)
        for number in range(self.num_experts):
            tokens = tokens_by_expert[number]
            if len(tokens):
                result = self._run(getattr(self, str(number)), hidden[tokens]) * shares_by_expert[number][:, None]
                output.index_add_(0, tokens, result.to(output.dtype))
        return output

    def _run(self, expert: Any, tokens: torch.Tensor) -> Any:
        if self._has_gate:
            inner = self._gate(torch.cat((getattr(expert, _GATE)(tokens), getattr(expert, _UP)(tokens)), -1))
        else:
            inner = self._activation(getattr(expert, _UP)(tokens))
        return getattr(expert, _DOWN)(inner)

    def _usual_gate(self, gate_and_up: torch.Tensor) -> Any:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self._activation(gate) * up
