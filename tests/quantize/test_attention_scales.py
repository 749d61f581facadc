"""The scales of the KV cache and of attention."""

from pathlib import Path

import pytest
import torch
from helpers import edit_tensors, tensors_in
from plans import export_logits
from tiny_families import save_family


def test_attention_is_quantized_and_reloads(quantized):
    plain, result = quantized("llama"), quantized("llama", "recipe.attention=fp8")
    tensors = tensors_in(result.model_path)
    assert float(tensors["model.layers.1.self_attn.prob_output_scale"]) == pytest.approx(1 / 448, rel=0.01)
    assert 0 < tensors["model.layers.1.self_attn.q_proj.output_scale"] < 1
    assert plain.fidelity.kl < result.fidelity.kl < 3 * plain.fidelity.kl


def test_min_kv_scale_is_a_floor(quantized):
    scales = tensors_in(quantized("llama", "recipe.min_kv_scale=0.5").model_path)
    assert {float(value) for name, value in scales.items() if "output_scale" in name} == {0.5}


def test_a_real_scale_of_one_is_not_taken_for_a_default(quantized):
    scales = tensors_in(quantized("llama", "recipe.min_kv_scale=1").model_path)
    assert 1 < float(scales["model.layers.0.self_attn.k_proj.output_scale"]) < 1.01


def test_probabilities_are_rounded_where_attention_is_called_mixer(quantized, tmp_path):
    result = quantized(save_family(tmp_path / "source", "nemotron_h"), "recipe.attention=fp8")
    before = export_logits(result, [0, 5, 6, 7])

    def clip_probabilities(tensors):
        tensors["backbone.layers.1.mixer.prob_output_scale"] /= 100

    edit_tensors(Path(result.model_path), clip_probabilities)
    assert not torch.equal(export_logits(result, [0, 5, 6, 7]), before)
