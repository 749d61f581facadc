"""Stacked experts, split into linear layers."""

import copy

import pytest
import tiny
import torch
import transformers

from hyperquant.runtime.experts import group_experts, split_stacked_experts

# gpt_oss has biases, transposed stacks and a gate of its own; nemotron_h has no gate.
KINDS = {
    "mixtral": tiny.ARCHITECTURES["mixtral"],
    "qwen3_moe": tiny.ARCHITECTURES["qwen3_moe"],
    "granitemoe": tiny.ARCHITECTURES["granitemoe"],
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 32},
    "nemotron_h": {"n_routed_experts": 4, "moe_intermediate_size": 64, "layers_block_type": ["moe", "attention"]},
}


def stacked_experts(model_type):
    config = transformers.AutoConfig.for_model(model_type, **(tiny.SHAPE | KINDS[model_type]))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    stacked = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    stacked.to_empty(device="cpu").requires_grad_(False)
    for parameter in stacked.parameters():
        parameter.normal_(std=0.1)
    return stacked


def tensors_of_each_expert(stacked):
    tensors = {}
    for name, stack in stacked.named_parameters():
        leaf = name.removesuffix("_bias")
        kind = "bias" if name.endswith("_bias") else "weight"
        for number, tensor in enumerate(stack):
            if kind == "weight" and stacked.is_transposed:
                tensor = tensor.T
            if leaf == "gate_up_proj":
                tensors[f"{number}.gate_proj.{kind}"], tensors[f"{number}.up_proj.{kind}"] = tensor.chunk(2)
            else:
                tensors[f"{number}.{leaf}.{kind}"] = tensor
    return tensors


@pytest.mark.parametrize("model_type", KINDS)
def test_split_experts_compute_what_transformers_stack_does(model_type):
    torch.manual_seed(0)
    stacked = stacked_experts(model_type)
    holder = torch.nn.ModuleDict({"experts": copy.deepcopy(stacked)})
    split_stacked_experts(holder)
    holder.experts.load_state_dict(tensors_of_each_expert(stacked), assign=True)

    # The second expert gets no token.
    chosen = torch.tensor([0, 2, 3])[torch.rand(40, 3).argsort()[:, :2]]
    call = torch.randn(40, 128), chosen, torch.rand(40, 2)
    assert isinstance(holder.experts.get_submodule("3.down_proj"), torch.nn.Linear)
    torch.testing.assert_close(holder.experts(*call), stacked(*call))


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize("share_a_rounding", [True, False])
def test_grouped_experts_compute_what_the_loop_does_with_the_same_roundings(model_type, share_a_rounding):
    torch.manual_seed(0)
    stacked = stacked_experts(model_type)
    holder = torch.nn.ModuleDict({"experts": copy.deepcopy(stacked)})
    split_stacked_experts(holder)
    holder.experts.load_state_dict(tensors_of_each_expert(stacked), assign=True)
    roundings = {}
    for name, module in holder.named_modules():
        if name.endswith("_proj"):
            roundings[module] = torch.tanh if name.endswith("down_proj") else torch.round
            module.register_forward_pre_hook(lambda module, args: roundings[module](*args))
    if not share_a_rounding:
        roundings[holder.get_submodule("experts.2.down_proj")] = torch.sin

    call = torch.randn(40, 128), torch.tensor([0, 2, 3])[torch.rand(40, 3).argsort()[:, :2]], torch.rand(40, 2)
    with torch.no_grad():
        looped = holder.experts(*call)
        group_experts(holder, roundings)
        torch.testing.assert_close(holder.experts(*call), looped, rtol=1e-4, atol=1e-4)
    assert hasattr(holder.experts, "0") != share_a_rounding
