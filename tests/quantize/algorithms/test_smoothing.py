"""The algorithms that move a factor from one layer to another."""

import shutil

import pytest
import torch
from helpers import copy_with_outliers, edit_tensors, pairs, tensors_in
from plans import EIGHT_BIT, FOUR_BIT
from unrounded import run_unrounded

from hyperquant.config import catalog

STAGES = catalog.algorithm_stages()


@pytest.fixture(scope="module")
def with_outliers(model, tmp_path_factory):
    """A model whose norms make two channels 64 times as large, and whose layers take that back."""
    folder = tmp_path_factory.mktemp("outliers") / "source"
    readers = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    return copy_with_outliers(model(), folder, "layernorm", readers, every=64)


@pytest.mark.parametrize("algorithm", STAGES["smoothing"])
def test_smoothing_takes_away_the_error_that_outliers_cause(algorithm, with_outliers, quantized):
    plain = quantized(with_outliers, *EIGHT_BIT)
    assert quantized(with_outliers, *EIGHT_BIT, f"recipe.algorithm={algorithm}").fidelity.kl < 0.05 * plain.fidelity.kl


def test_smoothquant_shares_an_outlier_evenly_between_inputs_and_weights(with_outliers, quantized):
    """With alpha at a half, the factor of 64 is undone exactly. Any other alpha leaves a power of it."""
    smoothed = (*EIGHT_BIT, "recipe.algorithm=smoothquant")
    gains = "model.layers.0.input_layernorm.weight"
    usual = tensors_in(quantized("llama", *smoothed).model_path)[gains]
    torch.testing.assert_close(tensors_in(quantized(with_outliers, *smoothed).model_path)[gains], usual)


@pytest.mark.slow
def test_balance_divides_biases_with_their_rows(model):
    source = model(dtype=torch.float32, attention_bias=True, mlp_bias=True)
    torch.testing.assert_close(run_unrounded(source, "balance").logits, run_unrounded(source).logits, rtol=0, atol=1e-4)


def test_gptq_after_balance_is_not_misled_by_the_outliers_that_are_gone(with_outliers, quantized):
    """Balance undoes the outliers, so GPTQ must be given the Hessians of the balanced inputs."""
    chain = (*FOUR_BIT, "recipe.algorithm=[balance,gptq]")
    assert quantized(with_outliers, *chain).fidelity.kl < 1.5 * quantized("llama", *chain).fidelity.kl


@pytest.mark.parametrize(
    ("algorithm", "model_type"), pairs(["smoothquant", "balance"], ["phi3", "gemma2", "qwen3_moe"])
)
def test_smoothing_other_families(algorithm, model_type, quantized, model):
    result = quantized(model_type, *EIGHT_BIT, f"recipe.algorithm={algorithm}")
    gains = "model.layers.1.input_layernorm.weight"
    assert not torch.equal(tensors_in(result.model_path)[gains], tensors_in(model(model_type))[gains])
    assert result.fidelity.kl < 0.005


@pytest.mark.parametrize(("smoothing", "feedback"), pairs(STAGES["smoothing"], STAGES["error_feedback"]))
@pytest.mark.long
def test_smoothing_leaves_error_feedback_its_gain(smoothing, feedback, quantized):
    alone, chained = (
        quantized("llama", *FOUR_BIT, f"recipe.algorithm=[{names}]") for names in (feedback, f"{smoothing},{feedback}")
    )
    assert chained.fidelity.kl < 1.5 * alone.fidelity.kl


@pytest.mark.parametrize(
    ("algorithm", "excluded"), pairs(["awq", "autosmoothquant"], ["*self_attn", "*down_proj", "*mlp"])
)
def test_smoothing_leaves_excluded_layers_as_they_are(algorithm, excluded, quantized, model):
    result = quantized("llama", *FOUR_BIT, f"recipe.algorithm={algorithm}", f"recipe.exclude_layers=[{excluded}]")
    source = tensors_in(model("llama"))
    kept = {n: t for n, t in tensors_in(result.model_path).items() if f"{excluded[1:]}." in n}
    assert kept
    assert all(torch.equal(tensor, source[name]) for name, tensor in kept.items())
    other_norm = "post_attention_layernorm" if excluded == "*self_attn" else "input_layernorm"
    gains = f"model.layers.1.{other_norm}.weight"
    assert not torch.equal(tensors_in(result.model_path)[gains], source[gains])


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
