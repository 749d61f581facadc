"""Sources with zeros, overflow or files past a limit."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import edit_tensors, pairs

import hyperquant

pytestmark = pytest.mark.slow
ZEROED = ["experts.1.", "layers.0.mlp.down_proj", "layers.0.self_attn.v_proj", "layers.1.mlp.gate_proj"]
JOBS = ["fp8 recipe.scheme=nvfp4", "int4_tuned", "fp8", "mxfp4_tuned", "nvfp4_tuned", "int4_awq", "ptpc_int8_gptq"]


@pytest.mark.parametrize(("zeroed", "job"), pairs(ZEROED, JOBS))
def test_a_layer_of_zeros_is_a_warning(zeroed, job, quantized, model, tmp_path):
    source = shutil.copytree(model("qwen3_moe" if "experts" in zeroed else "llama"), tmp_path / "source")
    edit_tensors(source, lambda tensors: [tensors[name].zero_() for name in tensors if zeroed in name])
    recipe, *words = job.split()
    result = quantized(source, *words, recipe=recipe)
    assert any("only zeros" in warning for warning in result.warnings)
    assert 0 < result.fidelity.kl < 0.5
    assert hyperquant.verify(result.run_folder, source=source).faults == ()


@pytest.mark.parametrize("recipe", ["fp8", "int4_gptq", "int4_awq", "ptpc_fp8"])
def test_an_overflow_of_fp16_stops_the_job_at_its_block(recipe, model, text, cli):
    source = shutil.copytree(model(dtype=torch.float16, num_hidden_layers=3), Path("source"))
    edit_tensors(source, lambda tensors: [tensors[name].mul_(300) for name in tensors if "layers.1.mlp" in name])
    done = cli(f"recipe={recipe}", "gpu=mi355x", "model=source", *text)
    assert (done.code, "block 1: Its activations overflow FP16" in done.err) == (3, True), done.err


def test_a_card_whose_yaml_expands_without_end_is_refused(model, plan):
    aliases = [
        f"{name}: &{name} [{', '.join([f'*{last}'] * 9)}]" for last, name in zip("abcdefgh", "bcdefghi", strict=True)
    ]
    card = shutil.copytree(model(), Path("source")) / "README.md"
    card.write_text("\n".join(["---", "a: &a [x, x]", *aliases, "language: *i", "---", ""]))
    found = plan("recipe=fp8", "gpu=mi355x", "model=source")
    assert (found["code"], "README.md" in str(found)) == (2, True)
