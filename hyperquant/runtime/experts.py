"""A block's experts as separate linear layers. transformers stacks them, and a stack cannot be quantized in parts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import grouped_mm_experts_forward

from hyperquant.model.names import usual_leaf

_GATE = usual_leaf("experts", "gate")
_UP = usual_leaf("experts", "up")
_GATE_UP = usual_leaf("experts", "gate_up")
_DOWN = usual_leaf("experts", "down")
# torch's grouped product needs rows that start at multiples of 16 bytes.
_ALIGNED_VALUES = 8

Rounding = Callable[[torch.Tensor], torch.Tensor]
"""Takes a layer's input, and returns it as an engine would round it."""


def split_stacked_experts(model: Any, keep_gate_up_whole: bool = False) -> None:
    """Replaces each module of stacked experts in a model that has no weights yet."""
    for name, module in list(model.named_modules()):
        if not isinstance(getattr(module, _DOWN, None), nn.Parameter):
            continue
        if getattr(module, "has_post_expert_norm", False):
            raise NotImplementedError("each expert's output has a norm, which hyperquant does not run")
        is_given_the_routing = len(inspect.signature(module.forward).parameters) > 1
        if is_given_the_routing:
            model.set_submodule(name, _RoutedExperts(module, keep_gate_up_whole))
        else:
            model.set_submodule(name, _ExpertsWithScaledInputs(module, keep_gate_up_whole))


def group_experts(block: nn.Module, roundings: Mapping[nn.Module, Rounding]) -> None:
    """Stacks a loaded block's experts again, so that two grouped products take the place of a loop over them.

    `roundings` are those of the linear layers' inputs. The layers and their hooks are gone afterwards, so this is
    only for running a finished model. Experts that cannot be grouped stay as they are.
    """
    for name, module in list(block.named_modules()):
        if isinstance(module, _RoutedExperts) and _can_be_grouped(module, roundings):
            block.set_submodule(name, _GroupedExperts(module, roundings))


@contextmanager
def recording_routing(block: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yields a list that gains, whenever the block's experts run, a row of the chosen experts for each token."""
    routing: list[torch.Tensor] = []
    experts = [module for module in block.modules() if isinstance(module, _Experts)]
    for module in experts:
        module.routing = routing
    try:
        yield routing
    finally:
        for module in experts:
            module.routing = None


def _can_be_grouped(experts: nn.Module, roundings: Mapping[nn.Module, Rounding]) -> bool:
    linears = {name: module for name, module in experts.named_modules() if isinstance(module, nn.Linear)}
    if any(it.in_features % _ALIGNED_VALUES or it.out_features % _ALIGNED_VALUES for it in linears.values()):
        return False
    of_tokens = {roundings.get(linear) for name, linear in linears.items() if not name.endswith(_DOWN)}
    of_inner = {roundings.get(linear) for name, linear in linears.items() if name.endswith(_DOWN)}
    return len(of_tokens) == 1 and len(of_inner) == 1


class _Experts(nn.Module):
    """Each expert is a child, named by its number."""

    routing: list[torch.Tensor] | None = None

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
        if self.routing is not None:
            self.routing.append(top_k_index)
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
        if self.routing is not None:
            is_chosen = inputs.any(-1).T.int()
            self.routing.append(is_chosen.topk(int(is_chosen.sum(1).max())).indices)
        output = torch.zeros_like(inputs)
        for number, tokens in enumerate(inputs):
            routed = tokens.any(-1).nonzero()[:, 0]
            if len(routed):
                output[number, routed] = self._run(getattr(self, str(number)), tokens[routed])
        return output.flatten(0, 1)


class _GroupedExperts(nn.Module):
    """Has the attributes that transformers' grouped path reads. It takes the weights away from `experts`."""

    is_transposed = False
    has_post_expert_norm = False
    _is_expert_parallel = False

    def __init__(self, experts: _RoutedExperts, roundings: Mapping[nn.Module, Rounding]) -> None:
        super().__init__()
        self.num_experts = experts.num_experts
        each = [experts.get_submodule(str(number)) for number in range(self.num_experts)]
        readers = [leaf for leaf in (_GATE_UP, _GATE, _UP) if hasattr(each[0], leaf)]
        self.has_gate = readers != [_UP]
        self.has_bias = getattr(each[0], _DOWN).bias is not None
        self._gate = experts._gate
        self._activation = experts._activation
        self._round_tokens = roundings.get(getattr(each[0], readers[0]), torch.Tensor.contiguous)
        self._round_inner = roundings.get(getattr(each[0], _DOWN), torch.Tensor.contiguous)
        self._stack(_GATE_UP if self.has_gate else _UP, each, readers)
        self._stack(_DOWN, each, [_DOWN])

    def _stack(self, name: str, experts: list[nn.Module], leaves: list[str]) -> None:
        weights = []
        biases = []
        for expert in experts:
            for leaf in leaves:
                linear = getattr(expert, leaf)
                weights.append(linear.weight)
                biases.append(linear.bias)
                delattr(expert, leaf)
        self.register_buffer(name, torch.stack(weights).view(len(experts), -1, weights[0].shape[1]))
        if self.has_bias:
            self.register_buffer(f"{name}_bias", torch.stack(biases).view(len(experts), -1))

    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return grouped_mm_experts_forward(self, self._round_tokens(hidden), top_k_index, top_k_weights)

    def _apply_gate(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        return self._round_inner(self._gate(gate_and_up))

    def act_fn(self, up: torch.Tensor) -> torch.Tensor:
        """Takes the place of `_apply_gate` in experts that have no gate."""
        return self._round_inner(self._activation(up))
