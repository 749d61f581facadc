"""The statistics of a layer's inputs."""

import torch


def test_one_massive_token_does_not_drown_the_others():
    from hyperquant.quantize.moments import observe_moments

    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(16, 4), torch.randn(2, 200, 16)
    inputs[:, 0, 5] = 30_000
    powers = observe_moments([layer], lambda: layer(inputs), whole=False)[layer]
    assert 1.5 < powers[5] / powers.median() < 4
