"""The algorithms that move a factor from one layer to another."""

import shutil

import pytest
import torch
from helpers import edit_tensors, tensors_in
from plans import EIGHT_BIT, FOUR_BIT

from hyperquant.config import catalog

STAGES = catalog.algorithm_stages()


@pytest.mark.parametrize("model_type", ["phi3", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("algorithm", ["smoothquant", "balance"])
def test_smoothing_other_families(algorithm, model_type, quantized):
    assert quantized(model_type, *EIGHT_BIT, f"recipe.algorithm={algorithm}").fidelity.kl < 0.005


@pytest.mark.parametrize("feedback", STAGES["error_feedback"])
@pytest.mark.parametrize("smoothing", STAGES["smoothing"])
def test_smoothing_leaves_error_feedback_its_gain(smoothing, feedback, quantized):
    alone, chained = (
        quantized("llama", *FOUR_BIT, f"recipe.algorithm=[{names}]") for names in (feedback, f"{smoothing},{feedback}")
    )
    assert chained.fidelity.kl < 1.5 * alone.fidelity.kl


@pytest.mark.parametrize("excluded", ["*self_attn", "*down_proj", "*mlp"])
@pytest.mark.parametrize("algorithm", ["awq", "autosmoothquant"])
def test_smoothing_leaves_excluded_layers_as_they_are(algorithm, excluded, quantized, model):
    result = quantized("llama", *FOUR_BIT, f"recipe.algorithm={algorithm}", f"recipe.exclude_layers=[{excluded}]")
    source = tensors_in(model("llama"))
    kept = {n: t for n, t in tensors_in(result.model_path).items() if f"{excluded[1:]}." in n}
    assert kept
    assert all(torch.equal(tensor, source[name]) for name, tensor in kept.items())


def test_balance_leaves_a_model_of_unknown_family_with_a_warning(quantized):
    result = quantized("olmo", recipe="int4_gptq")
    assert any("balance" in warning for warning in result.warnings)
    assert result.layer_errors


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_balance_undoes_channels_of_unequal_size(model_type, quantized, model, tmp_path):
    source = shutil.copytree(model(model_type), tmp_path / "source")

    def unbalance(tensors):
        factors = 2.0 ** (torch.arange(256) % 7)
        for name, weight in tensors.items():
            if name.endswith(("up_proj.weight", "w3.weight")):
                weight *= factors[: len(weight), None]
            elif name.endswith(("down_proj.weight", "w2.weight")):
                weight /= factors[: weight.shape[1]]

    edit_tensors(source, unbalance)
    only_mlps = (*FOUR_BIT, "recipe.exclude_layers=[*self_attn]")
    plain, balanced = (quantized(source, *only_mlps, f"recipe.algorithm={a}") for a in ("null", "balance"))
    assert balanced.fidelity.kl < 0.3 * plain.fidelity.kl
