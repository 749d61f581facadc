"""The evidence is of what the named engine and GPU compute."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import edit_tensors, tensors_in
from plans import calibration_samples, export_logits, exporter_of, source_logits
from tiny_families import save_family
from transformers import DynamicCache

import hyperquant

pytestmark = pytest.mark.slow
SAMPLE = list(range(2, 60))
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 10_000.0}


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    has_a_tower = config.get_text_config() is not config
    kind = transformers.AutoModelForImageTextToText if has_a_tower else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder)


@pytest.mark.parametrize(
    ("recipe", "weight_only", "native"), [("mxfp4", "h100", "mi355x"), ("ptpc_fp8", "a100", "h100")]
)
def test_a_weight_only_kernel_is_measured_with_unrounded_activations(recipe, weight_only, native, model, text):
    words = [*text, "recipe.export.format=compressed-tensors", "recipe.kv_cache=null"]
    wide, rounded = (hyperquant.run(recipe, gpu, model=model(), overrides=words) for gpu in (weight_only, native))
    decoded = exporter_of(rounded).whole_model(Path(rounded.model_path)).state_dict()
    weights_alone = shutil.copytree(model(), Path("decoded").resolve())
    edit_tensors(weights_alone, lambda tensors: tensors.update({name: decoded[name].clone() for name in tensors}))
    assert torch.equal(export_logits(wide, SAMPLE), source_logits(weights_alone, SAMPLE))
    assert wide.fidelity.kl < 0.8 * rounded.fidelity.kl


@pytest.mark.parametrize("algorithm", ["null", "gptq", "[clip,gptq]", "awq"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_layers_that_an_engine_fuses_have_one_weight_scale(model_type, algorithm, quantized):
    tensors = tensors_in(quantized(model_type, f"recipe.algorithm={algorithm}").model_path)
    for first, others in (("q_proj", ("k_proj", "v_proj")), ("gate_proj", ("up_proj",))):
        names = [name for name in tensors if name.endswith(f"{first}.weight_scale")]
        assert len({float(tensors[name]) for name in names}) > 1
        for name in names:
            assert all(tensors[name] == tensors[name.replace(first, other)] for other in others), name


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"rope_parameters": YARN}), ("qwen3_moe", {"rope_parameters": YARN}), ("llama4", {})],
)
def test_the_kv_scale_fits_what_transformers_puts_in_its_cache(family, changes, quantized, text, tmp_path):
    save = tiny.save_model if changes else save_family
    source = save(tmp_path / "source", family, dtype=torch.float32, **changes)
    result, whole = quantized(source), load(source)
    with torch.no_grad():
        samples = calibration_samples(source, text)
        caches = [whole(torch.tensor([ids]), past_key_values=DynamicCache()).past_key_values for ids in samples]
    largest = max(part.abs().max() for cache in caches for part in (cache.layers[0].keys, cache.layers[0].values))
    [scale] = [
        value for name, value in tensors_in(result.model_path).items() if "s.0.self_attn.k_proj.output_s" in name
    ]
    assert float(448 * scale) == pytest.approx(float(largest), rel=1e-3)

    # The cache holds FP8 values: those that RoPE has turned are rounded, and not the projection's.
    served = exporter_of(result).whole_model(Path(result.model_path))
    with torch.no_grad():
        codes = served(torch.tensor([SAMPLE]), use_cache=True).past_key_values.layers[0].keys / scale
    torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())
