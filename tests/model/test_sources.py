"""Source checkpoints that are out of the ordinary."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import bytes_in, config_of, edit_json, edit_tensors, tensors_in

from hyperquant import RequestError


def test_tensors_and_files_that_the_model_ignores_are_carried_over(quantized, model, tmp_path):
    source = Path(shutil.copytree(model("llama"), tmp_path / "with_mtp"))
    extra = {
        "mtp.layers.0.self_attn.k_proj.weight": torch.randn(64, 128).bfloat16(),
        "model.layers.2.eh_proj.weight": torch.randn(128, 256),
        "step": torch.tensor(7),
    }
    edit_tensors(source, lambda tensors: tensors.update(extra))
    (source / "generation_config.json").write_bytes(b'{ "temperature" : 0.6,\r\n "do_sample": false }')
    (source / "consolidated.safetensors").write_bytes(b"another copy of the weights")
    export = Path(quantized(source).model_path)

    assert all(torch.equal(tensors_in(export)[name], value) for name, value in extra.items())
    assert "mtp.layers.0.self_attn.k_proj" in config_of(export)["quantization_config"]["exclude"]
    for file in (
        "generation_config.json",
        "LICENSE",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ):
        assert bytes_in(export)[file] == bytes_in(source)[file]
    assert not (export / "consolidated.safetensors").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("recipe", ["fp8", "mxfp4", "int4_gptq"])
@pytest.mark.long
def test_other_source_dtypes(dtype, recipe, quantized, model):
    result = quantized(model("llama", dtype=dtype), recipe=recipe)
    assert tensors_in(result.model_path)["model.norm.weight"].dtype == dtype
    assert 0 < result.fidelity.kl < 0.5


def test_a_source_whose_inputs_must_be_rotated_is_refused(quantized):
    rotated = quantized("llama", "recipe.algorithm=online_rotation", recipe="mxfp4")
    with pytest.raises(RequestError, match="already quantized with Quark's rotation"):
        quantized(Path(rotated.model_path))


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(cli, model, text, tmp_path):
    source = Path(shutil.copytree(model("llama"), tmp_path / "custom"))
    (source / "custom.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(source / "config.json", lambda config: config.update(model_type="custom", auto_map=auto_map))
    words = ["recipe=fp8", "gpu=mi300x", f"model={source}", *text]
    refused = cli(*words)
    assert refused.code == 2
    assert "trust_remote_code" in refused.err
    assert not (tmp_path / "ran").exists()
    trusted = cli(*words, "trust_remote_code=true")
    assert trusted.code == 0, trusted.err
    assert "--trust-remote-code" in trusted.out
