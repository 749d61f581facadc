"""A source that is incomplete, damaged or at odds with itself is refused by name, and is never called verified."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import edit_json, edit_tensors, tensors_in
from safetensors.torch import save_file

pytestmark = pytest.mark.slow
JOB = ["recipe=ptpc_fp8", "gpu=mi355x", "model=source", "recipe.evaluation.text=null", "output_dir=run"]


def without(part):
    def change(tensors):
        doomed = [name for name in tensors if part in name]
        assert doomed
        for name in doomed:
            del tensors[name]

    return lambda source: edit_tensors(source, change)


def with_config(**changes):
    return lambda source: edit_json(source / "config.json", lambda config: config.update(changes))


def without_setting(key):
    return lambda source: edit_json(source / "config.json", lambda config: config.pop(key))


def with_tensor(name, make):
    return lambda source: edit_tensors(source, lambda tensors: tensors.update({name: make(tensors)}))


def with_value(name, value):
    def spoil(tensors):
        tensors[name].view(-1)[5] = value
        return tensors[name]

    return with_tensor(name, spoil)


def with_file(name, text):
    return lambda source: (source / name).write_text(text)


def with_small_embedding(source):
    with_tensor(EMBEDDING, lambda tensors: tensors[EMBEDDING][:200].clone())(source)
    with_config(vocab_size=200)(source)


EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"
FAULTS = {
    "a block": ("llama", without("layers.0."), "no tensors for block 0"),
    "the last block": ("llama", with_config(num_hidden_layers=3), "no tensors for block 2"),
    "a block too many": ("llama", with_config(num_hidden_layers=1), "the weights hold 2"),
    "a layer": ("llama", without("1.mlp.up_proj"), "layers.1.mlp.up_proj.weight"),
    "a layer in every block": ("llama", without("o_proj"), "layers.0.self_attn.o_proj.weight"),
    "a norm": ("qwen3", without("1.self_attn.k_norm"), "k_norm"),
    "a bias": ("qwen2", without("0.self_attn.v_proj.bias"), "v_proj.bias"),
    "the final norm": ("llama", without("model.norm"), "model.norm.weight"),
    "an expert": ("mixtral", without("1.block_sparse_moe.experts.3."), "experts.3"),
    "a Mamba tensor": ("granitemoehybrid", without("A_log"), "A_log"),
    "an untied head": ("mistral", without("lm_head"), "lm_head.weight"),
    "a head that is untied by default": ("llama", without_setting("tie_word_embeddings"), "lm_head.weight"),
    "a head that is not tied": ("mistral", with_config(tie_word_embeddings=True), "tie_word_embeddings"),
    "fewer experts in the config": ("granitemoe", with_config(num_local_experts=2), "config.json"),
    "another width": ("llama", with_config(intermediate_size=512), "calls for [512, 128]"),
    "other heads": ("llama", with_config(num_key_value_heads=4), "k_proj"),
    "another vocabulary": ("llama", with_config(vocab_size=400), "vocab_size 400"),
    "no tokenizer": ("llama", lambda source: (source / "tokenizer.json").unlink(), "has no tokenizer"),
    "a broken tokenizer": ("llama", with_file("tokenizer.json", "{"), "tokenizer cannot be loaded"),
    "a larger tokenizer": ("llama", with_small_embedding, "only 200 rows"),
    "an adapter beside it": ("llama", with_file("adapter_model.safetensors", ""), "LoRA adapter"),
    "an adapter in it": (
        "llama",
        with_tensor(UP.replace("weight", "lora_A.weight"), lambda t: t[UP][:8].clone()),
        "LoRA",
    ),
    "undeclared FP8": ("llama", with_tensor(UP, lambda t: t[UP].to(torch.float8_e4m3fn)), "no quantization_config"),
    "undeclared INT8": ("llama", with_tensor(UP, lambda t: t[UP].to(torch.int8)), "no quantization_config"),
    "NaN in a layer": ("llama", with_value(UP, torch.nan), UP),
    "NaN in a norm": ("llama", with_value("model.norm.weight", torch.nan), "model.norm.weight"),
    "infinity in the embedding": ("llama", with_value(EMBEDDING, -torch.inf), EMBEDDING),
    "an embedding of zeros": ("llama", with_tensor(EMBEDDING, lambda t: t[EMBEDDING] * 0), "only zeros"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_refused_by_name_and_runs_once_it_is_mended(fault, model, cli):
    model_type, spoil, named = FAULTS[fault]
    spoil(Path(shutil.copytree(model(model_type), "source")))
    done = cli(*JOB)
    assert (done.code, named in done.err) == (2, True), done.err
    assert not Path("run/model").exists()
    if fault in ("a block", "a layer", "NaN in a norm"):
        shutil.copytree(model(model_type), "source", dirs_exist_ok=True)
        assert cli(*JOB).code == 0


ODDITIES = {
    "an unused bias": (with_tensor(UP.replace("weight", "bias"), lambda t: torch.ones(256)), "no use for"),
    "an adapter's config": (with_file("adapter_config.json", "{}"), "No adapter is merged"),
    "a layer of zeros": (with_tensor(UP, lambda t: t[UP] * 0), "only zeros"),
    "another type": (with_config(dtype="float16"), "gives the type float16"),
    "another end token": (
        lambda source: [edit_json(source / name, lambda c: c.update(eos_token_id=7)) for name in CONFIGS],
        "may not stop",
    ),
}
CONFIGS = ("config.json", "generation_config.json")


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_harmless_disagreement_is_a_warning(oddity, model, cli):
    spoil, named = ODDITIES[oddity]
    spoil(Path(shutil.copytree(model(), "source")))
    assert named in cli(*JOB).err


def test_a_sound_source_has_no_warning(quantized):
    assert quantized("llama", recipe="ptpc_fp8").warnings == ()


def test_an_index_that_an_earlier_save_left_is_passed_over_but_its_shards_are_refused(model, quantized, cli):
    source = Path(shutil.copytree(model(), "source"))
    stale = {name: tensor * 2 for name, tensor in tensors_in(source).items()}
    save_file(stale, source / "model-00001-of-00001.safetensors", {"format": "pt"})
    index = {"weight_map": dict.fromkeys(stale, "model-00001-of-00001.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "both model.safetensors" in cli(*JOB).err
    (source / "model-00001-of-00001.safetensors").unlink()
    assert cli(*JOB).code == 0
    expected = tensors_in(quantized("llama", recipe="ptpc_fp8").model_path)
    assert torch.equal(tensors_in("run/model")[EMBEDDING], expected[EMBEDDING])


@pytest.mark.parametrize("spoil", [with_value("model.norm.weight", torch.nan), with_config(num_hidden_layers=3)])
def test_verify_finds_a_fault_that_the_export_took_over_from_its_source(spoil, model, quantized, cli):
    spoil(Path(shutil.copytree(model(), "source")))
    spoil(Path(shutil.copytree(quantized("llama", recipe="ptpc_fp8").model_path, "export")))
    assert cli("verify", "export", "--source", "source").code == 3
    assert cli("verify", "export").code == 3
