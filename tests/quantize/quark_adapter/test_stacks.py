"""Rounding many matrices in one step gives the bytes of Quark's own steps."""

import pytest
import torch
from safetensors.torch import save

from hyperquant.model.layer import Layer, LayerFunction
from hyperquant.quantize.quark_adapter import rounding, stacks
from hyperquant.schemes import dequantize

EVERY_BF16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


def matrices(seed):
    """Every usual BF16 value beside neighbours of all sizes, some zeros, and weights as a model has them."""
    randomness = torch.Generator().manual_seed(seed)
    usual = EVERY_BF16[(EVERY_BF16 == 0) | ((EVERY_BF16.abs() > 1e-30) & (EVERY_BF16.abs() < 1e30))]
    usual = usual[: len(usual) // 64 * 64]
    nearby = (torch.arange(len(usual)) + torch.randint(2000, (len(usual),), generator=randomness)).argsort()
    found = [usual.view(-1, 64), usual[nearby].view(-1, 64), torch.zeros(8, 64, dtype=torch.bfloat16)]
    found += [(0.02 * torch.randn(rows, 96, generator=randomness)).bfloat16() for rows in (8, 40, 8)]
    return {Layer(str(n), str(n), *each.shape, LayerFunction("mlp")): each for n, each in enumerate(found)}


def as_bytes(encoded):
    return {layer.name: save({end: it.clone() for end, it in tensors.items()}) for layer, tensors in encoded.items()}


@pytest.mark.parametrize("at_once", [1 << 10, 1 << 26])
@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "mxfp4"])
def test_the_bytes_are_quarks(scheme, at_once, monkeypatch):
    for module in (stacks, dequantize):
        monkeypatch.setattr(module, "values_at_once", lambda _: at_once)
    weights = matrices(seed=at_once)
    assert as_bytes(stacks.encode(scheme, weights)) == as_bytes(rounding._encode_one_by_one(scheme, weights, {}))
    assert all(map(torch.equal, weights.values(), matrices(seed=at_once).values()))
