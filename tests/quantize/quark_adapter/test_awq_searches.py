"""Our faster steps in Quark's AWQ."""

import pytest
import torch
from helpers import result_in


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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_search_for_scales_gives_quarks_bytes(family, model, text, cli, monkeypatch):
    from hyperquant.quantize.quark_adapter.processors import _AwqOnTheDevice

    words = ["recipe=int4_awq", "recipe.algorithm=awq", "gpu=mi355x", f"model={model(family, num_hidden_layers=1)}"]
    words += [*text, "recipe.evaluation.text=null"]
    assert cli(*words, "output_dir=ours").code == 0
    monkeypatch.delattr(_AwqOnTheDevice, "_compute_best_scale")
    assert cli(*words, "output_dir=quarks").code == 0
    assert result_in("ours")["export_checksums"] == result_in("quarks")["export_checksums"]
