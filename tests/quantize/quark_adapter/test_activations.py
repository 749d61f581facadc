"""How a reloaded model rounds its activations."""

import pytest
import torch

from hyperquant.config import catalog

CPU = torch.device("cpu")
ROUNDED_BY_QUARK = [name for name, s in catalog.schemes().items() if s.activations and not s.has_fp8_groups]


def hard_activations(dtype):
    """Every 16-bit value of a likely size, in order and shuffled, and tokens of zeros and of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    every = torch.where(every.abs() < 3e4, every, 0).to(dtype)
    shuffled = every[torch.randperm(len(every), generator=generator)]
    usual = torch.randn(256, 128, generator=generator) * torch.logspace(-9, 3, 256)[:, None]
    return torch.cat([every.view(-1, 128), shuffled.view(-1, 128), usual.to(dtype)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", ROUNDED_BY_QUARK)
def test_activations_get_the_very_values_that_quarks_quantizer_gives(scheme, dtype):
    from hyperquant.quantize.quark_adapter.activations import quarks_rounding, token_rounding
    from hyperquant.quantize.quark_adapter.specs import layer_config

    spec = layer_config(scheme).input_tensors
    values = hard_activations(dtype)
    scales = [None]
    if catalog.schemes()[scheme].static:
        scales = [torch.tensor(0.0137), torch.tensor(0.0137, dtype=dtype), torch.tensor(2.0, dtype=dtype)]
    for scale in scales:
        for tokens in (values, values[-40:, :64].unflatten(0, (2, 20))):
            before = tokens.clone()
            ours = token_rounding(spec, scale, CPU)(tokens)
            assert torch.equal(tokens, before)
            torch.testing.assert_close(ours, quarks_rounding(spec, scale, CPU)(tokens), rtol=0, atol=0, equal_nan=True)


def test_a_tokens_rounding_does_not_depend_on_its_neighbours():
    from hyperquant.quantize.quark_adapter.activations import token_rounding
    from hyperquant.quantize.quark_adapter.specs import layer_config

    round_tokens = token_rounding(layer_config("ptpc_int8").input_tensors, None, torch.device("cpu"))
    tokens = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 3, 6)[:, None]
    alone = torch.cat([round_tokens(token[None]) for token in tokens])
    assert torch.equal(round_tokens(tokens), alone)
    assert torch.equal(round_tokens(tokens.view(2, 3, 32)).view(6, 32), alone)
