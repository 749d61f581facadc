"""A block's experts as linear layers, which are all that Quark sees."""

from typing import Any

import torch
from quark.torch.utils.llm.module_replacement.quark_experts import QuarkExperts
from torch import nn


def split_fused_experts(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(getattr(module, "down_proj", None), nn.Parameter):
            model.set_submodule(name, _Experts.from_hf(module))


class _Experts(QuarkExperts):  # type: ignore[misc]
    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        """Quark's sums in Quark's order. It waits for the GPU twice for each expert, and this once for them all."""
        chosen, order = top_k_index.T.flatten().sort(stable=True)
        ends = torch.searchsorted(chosen, torch.arange(1, self.num_experts + 1, device=chosen.device)).tolist()
        routed = (part.tensor_split(ends)[:-1] for part in (order % len(hidden), top_k_weights.T.flatten()[order]))
        output = torch.zeros_like(hidden)
        for number, (tokens, shares) in enumerate(zip(*routed, strict=True)):
            if len(tokens):
                result = self._run(getattr(self, str(number)), hidden[tokens]) * shares[:, None]
                output.index_add_(0, tokens, result.to(output.dtype))
        return output

    def _run(self, expert: Any, tokens: torch.Tensor) -> Any:
        if self.has_gate:
            return expert.down_proj(self._apply_gate(torch.cat((expert.gate_proj(tokens), expert.up_proj(tokens)), -1)))
        return expert.down_proj((self.act_fn or nn.Identity())(expert.up_proj(tokens)))
