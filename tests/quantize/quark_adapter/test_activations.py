"""How a reloaded model rounds its activations."""

import torch


def test_a_tokens_rounding_does_not_depend_on_its_neighbours():
    from hyperquant.quantize.quark_adapter.activations import token_rounding
    from hyperquant.quantize.quark_adapter.specs import layer_config

    round_tokens = token_rounding(layer_config("ptpc_int8").input_tensors, None, torch.device("cpu"))
    tokens = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 3, 6)[:, None]
    alone = torch.cat([round_tokens(token[None]) for token in tokens])
    assert torch.equal(round_tokens(tokens), alone)
    assert torch.equal(round_tokens(tokens.view(2, 3, 32)).view(6, 32), alone)
