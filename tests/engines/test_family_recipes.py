"""The checks of every family that take too long for `make test`."""

from pathlib import Path

import pytest
import torch
import transformers
from family_runs import assert_same_logits, streamed, transformers_logits
from helpers import tensors_in
from plans import exporter_of
from tiny_families import FAMILIES, VARIANTS, save_family

import hyperquant

pytestmark = pytest.mark.engines
CASES = {name: (name, {}) for name in FAMILIES} | VARIANTS
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("case", CASES)
def test_the_main_recipes_give_a_verified_export_near_the_source(case, quantized, tmp_path):
    name, changes = CASES[case]
    source = save_family(tmp_path / name, name, **changes)
    for recipe, most_kl in {"fp8": 0.1, "ptpc_fp8": 0.1, "int4_gptq": 0.2, "mxfp4_gptq": 0.5}.items():
        if (name, recipe) in (("deepseek_v4", "fp8"), ("gpt_oss", "int4_gptq"), ("llama4", "int4_gptq")):
            continue  # vLLM cannot load it, so the plan refuses it.
        assert 0 < quantized(source, recipe=recipe).fidelity.kl < most_kl


@pytest.mark.parametrize("case", CASES)
def test_quarks_smoothing_leaves_the_logits(case, tmp_path):
    name, changes = CASES[case]
    source = save_family(tmp_path / name, name, torch.float32, **changes)
    expected = transformers_logits(source)
    for algorithm in ("smoothquant", "autosmoothquant", "awq"):
        logits, smoothed = streamed(source, algorithm)
        assert_same_logits(logits, expected)
        assert smoothed


def test_vllm_loads_the_kv_scales_of_a_fused_qkv(quantized, vllm):
    export = quantized("phi3").model_path
    answer = vllm("load", export)
    assert "error" not in answer, answer["error"][-3000:]
    for letter in "kv":
        written = tensors_in(export)[f"model.layers.1.self_attn.{letter}_proj.output_scale"]
        byte_sum = written.float().reshape(1).view(torch.uint8).sum()
        assert answer["byte_sums"][f"model.layers.1.self_attn.attn.{letter}_scale"] == byte_sum


def disc(colour):
    """A picture of a disc on white, as SmolVLM's processor gives it."""
    rows, columns = torch.meshgrid(torch.arange(512), torch.arange(512), indexing="ij")
    inside = (rows - 256) ** 2 + (columns - 256) ** 2 < 150**2
    pixels = torch.where(inside, torch.tensor(colour).view(3, 1, 1), 1.0)
    return (2 * pixels - 1)[None, None]


def answer(model, picture):
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = f"<|im_start|>User:{image}What color is the circle?<end_of_utterance>\nAssistant:"
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    tokens = tokenizer(prompt, return_tensors="pt")
    reply = model.float().generate(**tokens, pixel_values=picture, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(reply[0, tokens["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_rotated_smolvlm_answers_about_a_picture_as_its_source_does():
    words = ["recipe.algorithm=rotation", "recipe.evaluation.text=null"]
    result = hyperquant.run("ptpc_fp8", "mi355x", model=SMOLVLM, output_dir="run", overrides=words)
    export = exporter_of(result).whole_model(Path(result.model_path))
    source = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM)
    for word, colour in {"red": (1.0, 0.0, 0.0), "blue": (0.0, 0.0, 1.0)}.items():
        assert word in answer(source, disc(colour)).lower()
        assert word in answer(export, disc(colour)).lower()
