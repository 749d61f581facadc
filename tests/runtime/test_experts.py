"""Fused experts, split into linear layers."""

import pytest
import torch


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_our_experts_compute_what_quarks_do(model_type, model):
    import transformers
    from quark.torch.utils.llm.module_replacement.quark_experts import QuarkExperts

    from hyperquant.runtime.experts import split_fused_experts

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model(model_type))
    split_fused_experts(loaded)
    experts = next(module for module in loaded.modules() if isinstance(module, QuarkExperts))
    torch.manual_seed(0)
    # The second expert gets no token.
    chosen = torch.tensor([0, 2, 3])[torch.rand(40, 3).argsort()[:, :2]]
    call = torch.randn(40, 128).bfloat16(), chosen, torch.rand(40, 2).bfloat16()
    assert torch.equal(experts(*call), QuarkExperts.forward(experts, *call))
