"""Each file in conf/families/, held against transformers' own model of the types that it lists."""

import pytest
import torch
from unrounded import run_unrounded

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.family import families, family_of
from hyperquant.model.folder import read_folder

# The types that need no more than tiny.py's settings. test_every_family.py has a model of each of the other files.
MODEL_TYPES = ["cohere", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen2_moe", "qwen3_moe"]
for name in ("llama", "qwen", "granitemoe", "granitemoeshared", "granitemoehybrid"):
    MODEL_TYPES += families()[name].model_types


@pytest.fixture
def source(model_type, model):
    """In FP32, so that a wrong norm or feeder cannot hide among rounding errors."""
    return model(model_type, dtype=torch.float32)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_file_lists_every_layer(model_type, source):
    anatomy = anatomy_of(read_folder(source))
    assert anatomy.family is family_of(model_type)
    assert len(anatomy.layers_in(0)) >= 4
    assert anatomy.guessed_layers == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.long
def test_smoothing_and_rotation_change_the_weights_and_not_the_logits(model_type, source):
    plain = run_unrounded(source)
    algorithms = ["balance"]
    if not family_of(model_type).no_rotation:
        algorithms.append("rotation")
    for algorithm in algorithms:
        after = run_unrounded(source, algorithm)
        torch.testing.assert_close(after.logits, plain.logits, rtol=0, atol=1e-4)
        for layer, weight in after.weights.items():
            # Smoothing moves no factor into a layer that shares its norm with a router, or that nothing feeds.
            if algorithm == "rotation" or layer.function.fed_by or layer.projection in ("q", "k", "v", "qkv"):
                assert not torch.allclose(weight, plain.weights[layer], rtol=0.01), (algorithm, layer.name)


@pytest.mark.parametrize(("model_type", "is_guessed"), [("olmo", True), ("llama", False)])
def test_a_model_with_no_family_file_is_told_that_its_roles_are_guessed(model_type, is_guessed, plan, model):
    answer = plan("recipe=ptpc_fp8", "gpu=mi300x", f"model={model(model_type)}")
    warning = f"no family file for the model type {model_type}, so the layers' roles are guessed"
    assert (answer["supported"], warning in " ".join(answer["warnings"])) == (True, is_guessed)


def test_a_family_whose_check_in_vllm_stops_short_says_why():
    for name, family in families().items():
        check = family.checked_in_vllm
        assert bool(check.why) == (check.depth != "log-probabilities"), name
