"""A block's experts as separate linear layers. transformers stacks them, and a stack cannot be quantized in parts."""

import inspect
from typing import Any

import torch
from torch import nn

from hyperquant.model.names import usual_leaf

_GATE = usual_leaf("experts", "gate")
_UP = usual_leaf("experts", "up")
_GATE_UP = usual_leaf("experts", "gate_up")
_DOWN = usual_leaf("experts", "down")


def split_stacked_experts(model: Any, keep_gate_up_whole: bool = False) -> None:
    """Replaces each module of stacked experts in a model that has no weights yet."""
    for name, module in list(model.named_modules()):
        if not isinstance(getattr(module, _DOWN, None), nn.Parameter):
            continue
        is_given_the_routing = len(inspect.signature(module.forward).parameters) > 1
        if is_given_the_routing:
            model.set_submodule(name, _RoutedExperts(module, keep_gate_up_whole))
        else:
            model.set_submodule(name, _ExpertsWithScaledInputs(module, keep_gate_up_whole))


class _Experts(nn.Module):
    """Each expert is a child, named by its number."""

    def __init__(self, stacked: Any, keep_gate_up_whole: bool) -> None:
        super().__init__()
        down = getattr(stacked, _DOWN)
        self.num_experts, width, inner = down.shape
        gate_up = getattr(stacked, _GATE_UP, None)
        if gate_up is not None and gate_up.shape[1:] == (inner, 2 * width):
            width, inner = inner, width
        has_bias = hasattr(stacked, f"{_DOWN}_bias")
        # A bound method, since the stack must not become a child.
        self._gate = getattr(stacked, "_apply_gate", self._usual_gate)
        self._activation = getattr(stacked, "act_fn", nn.Identity())

        if gate_up is None:
            shapes = {_UP: (width, inner)}
        elif keep_gate_up_whole:
            shapes = {_GATE_UP: (width, 2 * inner)}
        else:
            shapes = {_GATE: (width, inner), _UP: (width, inner)}
        shapes[_DOWN] = (inner, width)
        for number in range(self.num_experts):
            expert = nn.Module()
            for leaf, (columns, rows) in shapes.items():
                expert.add_module(leaf, nn.Linear(columns, rows, has_bias, device="meta", dtype=down.dtype))
            self.add_module(str(number), expert)

    def _run(self, expert: Any, tokens: torch.Tensor) -> Any:
        if hasattr(expert, _GATE_UP):
            inner = self._gate(getattr(expert, _GATE_UP)(tokens))
        elif hasattr(expert, _GATE):
            inner = self._gate(torch.cat((getattr(expert, _GATE)(tokens), getattr(expert, _UP)(tokens)), -1))
        else:
            inner = self._activation(getattr(expert, _UP)(tokens))
        return getattr(expert, _DOWN)(inner)

    def _usual_gate(self, gate_and_up: torch.Tensor) -> Any:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self._activation(gate) * up


class _RoutedExperts(_Experts):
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


class _ExpertsWithScaledInputs(_Experts):
    """Llama 4 gives every expert every token, multiplied by its share, which is zero for most."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Tokens of zeros would give zeros, and would pass for calibration text."""
        inputs = hidden.unflatten(0, (self.num_experts, -1))
        output = torch.zeros_like(inputs)
        for number, tokens in enumerate(inputs):
            routed = tokens.any(-1).nonzero()[:, 0]
            if len(routed):
                output[number, routed] = self._run(getattr(self, str(number)), tokens[routed])
        return output.flatten(0, 1)
