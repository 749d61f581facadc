"""Our faster step in Quark's AWQ."""

import torch


def test_the_fast_clip_search_finds_quarks_limits():
    from quark.torch.algorithm.awq.awq import AwqProcessor
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.quantize.quark_adapter.processors import Awq
    from hyperquant.quantize.quark_adapter.specs import layer_config

    torch.manual_seed(0)
    linear = QuantLinear.from_float(torch.nn.Linear(96, 64), layer_config("uint4_wo_32")).requires_grad_(False)
    inputs = torch.randn(2, 100, 96) * torch.rand(96)
    processor = Awq.__new__(Awq)
    processor.using_accelerate, processor.device = False, torch.device("cpu")
    theirs = AwqProcessor._compute_best_clip(processor, linear, inputs)
    assert torch.equal(processor._compute_best_clip(linear, inputs), theirs)
