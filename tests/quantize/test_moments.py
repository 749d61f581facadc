"""The statistics of a layer's inputs."""

import torch

from hyperquant.quantize.moments import add_outer_products, observe_moments


def test_one_massive_token_does_not_drown_the_others():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(16, 4), torch.randn(2, 200, 16)
    inputs[:, 0, 5] = 30_000
    powers = observe_moments([layer], lambda: layer(inputs), whole=False)[layer]
    assert 1.5 < powers[5] / powers.median() < 4


def test_a_samples_first_token_counts_as_sixteen_others_and_an_experts_does_not():
    layer, tokens = torch.nn.Linear(3, 1), torch.eye(3)
    in_a_sample = observe_moments([layer], lambda: layer(tokens[None]), whole=True)[layer]
    torch.testing.assert_close(in_a_sample, torch.diag(torch.tensor([16.0, 1, 1])))
    torch.testing.assert_close(observe_moments([layer], lambda: layer(tokens), whole=True)[layer], torch.eye(3))


def test_a_wide_hessian_is_the_plain_product():
    tokens = torch.randn(50, 1601, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    total = torch.ones(1601, 1601)
    add_outer_products(total, tokens)
    torch.testing.assert_close(total, 1 + tokens.T @ tokens, atol=1e-3, rtol=1e-4)
    assert torch.get_float32_matmul_precision() == "highest"
