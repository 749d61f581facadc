"""The rotation of the residual stream."""

import shutil

import pytest
import torch
from helpers import edit_tensors
from plans import EIGHT_BIT
from unrounded import run_unrounded

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.slow
def test_an_outlier_is_spread_evenly_over_all_channels(model, tmp_path):
    def plant_outlier(tensors):
        tensors[EMBEDDING][7] = 0
        tensors[EMBEDDING][7, 3] = 128**0.5

    source = shutil.copytree(model(dtype=torch.float32), tmp_path / "source")
    edit_tensors(source, plant_outlier)
    torch.testing.assert_close(run_unrounded(source, "rotation").ends[EMBEDDING][7].abs(), torch.ones(128))


@pytest.mark.slow
def test_biases_are_rotated_with_their_layers(model):
    source = model(dtype=torch.float32, attention_bias=True, mlp_bias=True)
    torch.testing.assert_close(
        run_unrounded(source, "rotation").logits, run_unrounded(source).logits, rtol=0, atol=1e-4
    )


def test_rotation_of_a_width_that_has_no_hadamard_matrix(quantized, model):
    source = model("llama", hidden_size=8 * 43, num_attention_heads=4, head_dim=32)
    assert quantized(source, *EIGHT_BIT, "recipe.algorithm=rotation").fidelity.kl < 0.01
    assert not torch.allclose(run_unrounded(source, "rotation").ends[EMBEDDING], run_unrounded(source).ends[EMBEDDING])
