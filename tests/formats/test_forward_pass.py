"""`verify --source` runs both models, and so finds faults that no tensor shows alone."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import command, edit_json, edit_tensors

import hyperquant

pytestmark = pytest.mark.slow
COMPRESSED = "recipe.export.format=compressed-tensors"


def multiply(ending, factor):
    def change(tensors):
        names = [name for name in tensors if name.endswith(ending)]
        assert names
        for name in names:
            tensors[name] *= factor

    return lambda folder: edit_tensors(folder, change)


def flip_symmetric(folder):
    def change(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"]["symmetric"] = not group["weights"]["symmetric"]

    edit_json(folder / "config.json", change)


@pytest.mark.parametrize(
    ("recipe", "words", "damage"),
    [
        ("int4_tuned", [COMPRESSED], multiply("layernorm.weight", 0)),
        ("int4_tuned", [COMPRESSED], multiply("1.post_attention_layernorm.weight", 3)),
        ("int4_tuned", [COMPRESSED], multiply("weight_scale", 16)),
        ("int4_tuned", [COMPRESSED], flip_symmetric),
        ("int4_tuned", [], multiply("1.self_attn.v_proj.weight_scale", 4)),
        ("mxfp4_tuned", [], multiply("0.input_layernorm.weight", 0)),
        ("ptpc_int8", ["recipe.algorithm=rotation"], multiply("model.norm.weight", 4)),
        ("ptpc_int8", ["recipe.algorithm=rotation"], multiply("0.mlp.down_proj.weight_scale", 0.1)),
        ("fp8", [], multiply("input_scale", 0.01)),
        ("fp8", [], multiply("output_scale", 0.01)),
        ("fp8", ["recipe.scheme=int8"], multiply("1.mlp.down_proj.input_scale", 0.01)),
        ("fp8", ["recipe.scheme=int8"], multiply("1.mlp.down_proj.input_scale", 100)),
    ],
)
def test_a_damaged_export_fails_away_from_its_runs_checksums(recipe, words, damage, quantized, model, cli):
    export = shutil.copytree(quantized("llama", *words, recipe=recipe).model_path, Path("export"))
    assert hyperquant.verify(export, source=model()).ok
    damage(export)
    assert cli("verify", export, "--source", model()).code == 3


def test_the_fault_is_named_where_it_lies_even_among_experts(quantized, model):
    export = shutil.copytree(quantized("qwen3_moe").model_path, Path("export"))
    assert hyperquant.verify(export, source=model("qwen3_moe")).ok
    edit_tensors(export, lambda all_: [all_[name].mul_(0.01) for name in all_ if "1.mlp" in name and "input_s" in name])
    faults = hyperquant.verify(export, source=model("qwen3_moe")).faults
    assert [fault.where for fault in faults] == ["model.layers.1.mlp"]


def test_outliers_under_a_static_integer_scale_are_poor_fidelity_and_no_fault(quantized, model, tmp_path):
    source = shutil.copytree(model(), tmp_path / "source")

    def add_an_outlier(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][0] *= 4096
        tensors["model.layers.0.mlp.down_proj.weight"][:, 0] /= 4096

    edit_tensors(source, add_an_outlier)
    result = quantized(source, "recipe.scheme=int8", "recipe.exclude_layers=[*up_proj,*gate_proj]")
    assert result.fidelity.kl > 10 * quantized("llama", "recipe.scheme=int8").fidelity.kl
    assert hyperquant.verify(result.run_folder, source=source).faults == ()


def test_it_says_when_it_has_not_run_the_model(quantized, model):
    export = quantized("llama").model_path
    assert any("forward pass (needs --source)" in line for line in hyperquant.verify(export).not_checked)
    assert not any("forward pass" in line for line in hyperquant.verify(export, source=model()).not_checked)


def test_a_scheme_that_the_gpu_only_emulates_is_a_fault(quantized, cli):
    export = quantized("llama", recipe="mxfp4").model_path
    done = cli("verify", export, "--gpu", "mi300x")
    assert (done.code, "emulated on mi300x" in done.out + done.err) == (3, True)
    assert cli("verify", export, "--gpu", "mi355x").code == 0


@pytest.mark.long
def test_only_the_forward_pass_needs_quark_and_it_prints_nothing_of_its_own(quantized, model):
    export = quantized("llama").model_path
    done = command("verify", export, "--source", model())
    assert (done.returncode, done.stderr) == (0, "")
    Path("sitecustomize.py").write_text("import sys; sys.modules['quark'] = None")
    assert command("verify", export, env=os.environ | {"PYTHONPATH": str(Path.cwd())}).returncode == 0
