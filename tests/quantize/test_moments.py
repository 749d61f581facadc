"""The statistics of a layer's inputs."""

import pytest
import torch

from hyperquant import RunError
from hyperquant.quantize.moments import add_outer_products, cholesky, observe_moments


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


def test_a_matrix_that_rounding_left_indefinite_is_damped_and_the_others_are_not():
    sound, indefinite = torch.tensor([[2.0, 1], [1, 2]]), torch.tensor([[1.0, 1.01], [1.01, 1]])
    lower = cholesky(torch.stack([sound, indefinite]))
    torch.testing.assert_close(lower @ lower.mT, torch.stack([sound, indefinite + 0.1 * torch.eye(2)]))
    with pytest.raises(RunError, match="cannot be factored"):
        cholesky(torch.full((2, 2), torch.nan))


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_callers_precision_is_left_as_it_was(precision, quantized):
    products = torch.backends.cuda.matmul
    usual, products.fp32_precision = products.fp32_precision, precision
    try:
        assert quantized("llama", f"recipe.description={precision}", recipe="int4_gptq").status == "done"
        assert products.fp32_precision == precision
    finally:
        products.fp32_precision = usual
