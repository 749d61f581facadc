"""Each fault is planted in a sound export, and must be found and named."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import edit_json, edit_tensors

from hyperquant import RunError
from hyperquant.formats import shards
from hyperquant.formats.checks.report import verify_contents
from hyperquant.formats.quark.contents import Contents
from hyperquant.model.folder import read_folder, survey

LAYER = "model.layers.1.mlp.down_proj"
KEYS = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def export(quantized, tmp_path):
    def copy(*job):
        return Path(shutil.copytree(quantized(*job).model_path, tmp_path / "export"))

    return copy


def faults(folder, source):
    checkpoint, damage = survey(folder)
    found = verify_contents(Contents(checkpoint, read_folder(source), is_ours=True))
    return "\n".join(map(str, [*damage, *found.faults]))


@pytest.mark.parametrize("name", [f"{LAYER}.weight_scale", f"{LAYER}.input_scale", f"{KEYS}.output_scale"])
@pytest.mark.parametrize(
    ("value", "word"),
    [("nan", "NaN"), ("inf", "infinite"), ("3e38", "doubles"), (0, "zero"), (-1, "negative"), (1, "default")],
)
def test_a_bad_scale(name, value, word, export, model):
    folder = export("llama")
    edit_tensors(folder, lambda tensors: tensors[name].fill_(float(value)))
    assert faults(folder, model("llama")).startswith(f"{name}: ")
    assert word in faults(folder, model("llama"))


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.weight",
        f"{LAYER}.weight_scale",
        f"{LAYER}.input_scale",
        f"{KEYS}.output_scale",
        "model.norm.weight",
    ],
)
def test_a_lost_tensor(name, export, model):
    folder = export("llama")
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    assert name.removesuffix(".weight_scale") in faults(folder, model("llama"))


def test_a_lost_expert(export, model):
    folder, expert = export("granitemoe"), "model.layers.0.block_sparse_moe.experts.3.up_proj"
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(expert)])
    assert f"{expert}.weight: The source has this tensor" in faults(folder, model("granitemoe"))


@pytest.mark.parametrize("scheme", ["fp8", "ptpc_int8", "uint4_wo_32", "mxfp4", "mxfp6_e2m3", "nvfp4"])
@pytest.mark.parametrize("damage", ["two rows swapped", "scales doubled"])
def test_weights_that_are_not_the_sources(damage, scheme, export, model):
    def change(tensors):
        if damage == "two rows swapped":
            codes = tensors[f"{LAYER}.weight"].view(torch.uint8)
            codes[[0, 1]] = codes[[1, 0]]
        else:
            scale = tensors[f"{LAYER}.weight_scale_2" if scheme == "nvfp4" else f"{LAYER}.weight_scale"]
            scale += 1 if scale.dtype == torch.uint8 else scale

    folder = export("llama", f"recipe.scheme={scheme}")
    assert faults(folder, model("llama")) == ""
    edit_tensors(folder, change)
    assert f"{LAYER}.weight: It is further from the source" in faults(folder, model("llama"))


def test_unrelated_weights_are_found_after_gptq_too(export, model):
    folder = export("llama", "recipe.algorithm=gptq")
    edit_tensors(folder, lambda t: t.update({f"{LAYER}.weight": t["model.layers.0.mlp.down_proj.weight"].clone()}))
    assert f"{LAYER}.weight: It is further" in faults(folder, model("llama"))


def test_nan_weights_are_found_after_an_algorithm_rescaled_them(export, model):
    folder = export("llama", "recipe.algorithm=awq")
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.weight"].view(torch.uint8)[3, 3].fill_(127))
    assert f"{LAYER}.weight: It holds NaN" in faults(folder, model("llama"))


def test_bf16_declared_as_fp8(export, model):
    folder = export("llama")
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.weight": tensors[f"{LAYER}.weight"].bfloat16()}))
    assert f"{LAYER}.weight: It is BF16 [128, 256], but the config declares F8_E4M3" in faults(folder, model("llama"))


@pytest.mark.parametrize("algorithm", ["null", "awq"])
def test_a_changed_excluded_tensor(algorithm, export, model):
    folder = export("llama", f"recipe.algorithm={algorithm}")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"].view(torch.int16)[5, 5].add_(1))
    assert "model.embed_tokens.weight: It is not quantized, yet it differs" in faults(folder, model("llama"))


@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.block_sparse_moe.router.layer"])
def test_an_unquantized_layer_missing_from_exclude(name, export, model):
    folder = export("granitemoe")
    edit_json(folder / "config.json", lambda config: config["quantization_config"]["exclude"].remove(name))
    assert f"{name}: It is BF16, but it is missing from `exclude`" in faults(folder, model("granitemoe"))


@pytest.mark.parametrize(
    "file",
    ["tokenizer.json", "generation_config.json", "chat_template.jinja", "model-00002-of-00003.safetensors"],
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_lost_or_truncated_file(damage, file, export, model):
    folder = export("llama")
    damage(folder / file)
    assert faults(folder, model("llama")).startswith(f"{file}: ")


def test_a_changed_config(export, model):
    folder = export("llama")
    edit_json(folder / "config.json", lambda config: config["rope_parameters"].update(rope_theta=5))
    assert "config.json: rope_parameters.rope_theta: It is 5" in faults(folder, model("llama"))


def test_a_job_that_fails_verification_leaves_no_model(quantized, model, tmp_path, monkeypatch):
    def with_nan(_exporter, piece):
        values = piece.tensors()
        if f"{LAYER}.weight" in values:
            values[f"{LAYER}.weight"].view(torch.uint8)[0, 0] = 0x7F
        return values

    source = model("llama")
    monkeypatch.setattr(shards.ShardExporter, "tensors_of", with_nan)
    with pytest.raises(RunError, match=f"{LAYER}.weight"):
        quantized(source, f"output_dir={tmp_path}/run")
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == [
        "hyperquant.log",
        "recipe.yaml",
        "report.html",
        "result.json",
    ]
    assert not list(Path("run").rglob("*.safetensors"))


@pytest.mark.parametrize("algorithm", ["awq", "[balance,clip,gptq]"])
@pytest.mark.parametrize("damage", ["another layer's", "zeros"])
def test_wrong_weights_are_found_after_smoothing(damage, algorithm, export, model):
    def change(tensors):
        other = tensors[f"{LAYER.replace('1', '0')}.weight"]
        tensors[f"{LAYER}.weight"] = other.clone() * (damage != "zeros")

    folder = export("llama", "recipe.scheme=int4_wo_32", "recipe.kv_cache=null", f"recipe.algorithm={algorithm}")
    assert faults(folder, model("llama")) == ""
    edit_tensors(folder, change)
    assert faults(folder, model("llama")).startswith(f"{LAYER}.weight: It is further from the source")
