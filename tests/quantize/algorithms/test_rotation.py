"""The rotation of the residual stream."""

from plans import EIGHT_BIT


def test_rotation_of_a_width_that_has_no_hadamard_matrix(quantized, model):
    source = model("llama", hidden_size=8 * 43, num_attention_heads=4, head_dim=32)
    assert quantized(source, *EIGHT_BIT, "recipe.algorithm=rotation").fidelity.kl < 0.01
