"""Each file in conf/families/, held against transformers' own model of each type that it lists."""

import pytest
import torch
from unrounded import run_unrounded

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.family import families, family_of
from hyperquant.model.folder import read_folder

MODEL_TYPES = []
for family in families().values():
    MODEL_TYPES += family.model_types


@pytest.fixture
def source(model_type, model):
    """In FP32, so that a wrong norm or feeder cannot hide among rounding errors."""
    return model(model_type, dtype=torch.float32)


def test_no_model_type_is_in_two_families():
    assert len(set(MODEL_TYPES)) == len(MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_file_lists_every_layer(model_type, source):
    anatomy = anatomy_of(read_folder(source))
    assert anatomy.family is family_of(model_type)
    assert len(anatomy.layers_in(0)) >= 4
    assert anatomy.guessed_layers == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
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


@pytest.mark.parametrize(("model_type", "is_guessed"), [("olmo2", True), ("llama", False)])
def test_a_model_with_no_family_file_is_told_that_its_roles_are_guessed(model_type, is_guessed, plan, model):
    answer = plan("recipe=ptpc_fp8", "gpu=mi300x", f"model={model(model_type)}")
    warning = f"no family file for the model type {model_type}, so the layers' roles are guessed"
    assert (answer["supported"], warning in " ".join(answer["warnings"])) == (True, is_guessed)
