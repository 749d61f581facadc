"""What holds for every algorithm."""

import pytest
import torch
from helpers import bytes_in, config_of, pairs, tensors_in
from plain_quark import reload_with_quark
from plans import EIGHT_BIT, FOUR_BIT, calibration_samples, kl_on

from hyperquant.config import catalog

# The online rotation takes only MXFP4, and has tests of its own.
ALGORITHMS = ["[clip,gptq]" if name == "clip" else name for name in catalog.algorithms() if name != "online_rotation"]


def assert_it_changed_the_weights(algorithm, result, plain):
    """The files' bytes would prove nothing, since config.json and the model card name the algorithm."""
    ours, theirs = tensors_in(result.model_path), tensors_in(plain.model_path)
    changed_blocks = set()
    for name in ours:
        is_quantized = name.startswith("model.layers.") and f"{name}_scale" in ours
        if is_quantized and not torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8)):
            changed_blocks.add(name.split(".")[2])
    if algorithm == "autosmoothquant":
        assert changed_blocks  # Its search may find that a block is best left as it is.
    else:
        assert changed_blocks == {"0", "1"}


@pytest.mark.parametrize(
    ("algorithm", "model_type"), pairs(ALGORITHMS, ["qwen2", "qwen3", "mixtral", "granitemoehybrid"])
)
def test_an_algorithm_changes_the_weights_but_not_what_the_model_computes(algorithm, model_type, quantized, model):
    before = bytes_in(model(model_type))
    plain = quantized(model_type, *EIGHT_BIT)
    result = quantized(model_type, *EIGHT_BIT, f"recipe.algorithm={algorithm}")
    assert_it_changed_the_weights(algorithm, result, plain)
    assert tensors_in(result.model_path).keys() >= tensors_in(plain.model_path).keys()
    assert result.fidelity.kl < (0.02 if algorithm == "qronos" else 0.005)
    assert bytes_in(model(model_type)) == before


@pytest.mark.parametrize("algorithm", ["gptq", "gptaq", "qronos", "awq"])
def test_an_algorithm_lowers_the_error_on_the_text_it_saw(algorithm, quantized, model, text):
    seen = calibration_samples(model(), text)
    plain = quantized("llama", *FOUR_BIT)
    result = quantized("llama", *FOUR_BIT, f"recipe.algorithm={algorithm}")
    assert kl_on(seen, result, model()) < 0.9 * kl_on(seen, plain, model())
    assert result.size == plain.size
    assert reload_with_quark(result.model_path)(torch.tensor([[0, 5, 9]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("algorithm", "scheme"), pairs(ALGORITHMS, ["fp8", "int8", "mxfp4", "mxfp4_fp8", "uint4_wo_64"])
)
def test_algorithms_work_with_each_kind_of_scheme(algorithm, scheme, quantized):
    plain = quantized("llama", f"recipe.scheme={scheme}")
    result = quantized("llama", f"recipe.scheme={scheme}", f"recipe.algorithm={algorithm}")
    assert_it_changed_the_weights(algorithm, result, plain)
    assert result.fidelity.kl < 2 * plain.fidelity.kl


@pytest.mark.parametrize(
    ("algorithm", "scheme"),
    pairs(["gptq", "awq", "autosmoothquant"], ["amdfp4", "mxfp6_e3m2", "int4_wa_64", "uint4_wo_per_channel"]),
)
@pytest.mark.long
def test_algorithms_work_with_the_rarer_schemes(algorithm, scheme, quantized):
    words = [f"recipe.scheme={scheme}", "engine=transformers"]
    plain = quantized("llama", *words)
    result = quantized("llama", *words, f"recipe.algorithm={algorithm}")
    assert_it_changed_the_weights(algorithm, result, plain)
    assert result.fidelity.kl < 2 * plain.fidelity.kl


@pytest.mark.parametrize("algorithm", ["rotation", "smoothquant", "balance", "gptq", "[clip,gptq]"])
@pytest.mark.long
def test_algorithms_work_with_two_stages_of_scales(algorithm, quantized):
    result = quantized("llama", "recipe.scheme=nvfp4", f"recipe.algorithm={algorithm}")
    assert_it_changed_the_weights(algorithm, result, quantized("llama", "recipe.scheme=nvfp4"))
    assert result.fidelity.kl < 0.2


@pytest.mark.parametrize("algorithm", ["gptaq", "qronos"])
def test_an_algorithm_that_sees_the_sources_activations_makes_up_for_earlier_layers(algorithm, quantized, model, text):
    """Given only the quantized model's activations, it would do no better than GPTQ."""
    seen = calibration_samples(model(), text)
    # Nearly all of the error is the first block's, or the gain would be lost in the second one's own rounding.
    words = (*EIGHT_BIT, "recipe.layers={model.layers.0: int4_wo_128}")
    gptq = quantized("llama", *words, "recipe.algorithm=gptq")
    result = quantized("llama", *words, f"recipe.algorithm={algorithm}")
    assert kl_on(seen, result, model()) < 0.92 * kl_on(seen, gptq, model())


def test_algorithms_chain(quantized):
    result = quantized("llama", *FOUR_BIT, "recipe.algorithm=[QuaRot,awq,gptq]")
    config = config_of(result.model_path)
    assert [entry["name"] for entry in config["quantization_config"]["algo_config"]] == [
        "rotation",
        "awq",
        "gptq",
    ]
    assert config["tie_word_embeddings"] is False
    assert result.fidelity.kl < quantized("llama", *FOUR_BIT).fidelity.kl
    assert reload_with_quark(result.model_path)(torch.tensor([[0, 5, 9]])).logits.isfinite().all()
