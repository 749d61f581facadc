"""The rotation that an engine applies to layers' inputs."""

import shutil

import pytest
import scipy.linalg
import torch
from helpers import config_of, edit_json, edit_tensors, tensors_in, text_of
from plain_quark import reload_with_quark
from plans import export_logits, plan_of

from hyperquant.config import catalog
from hyperquant.formats import format_named
from hyperquant.model.folder import read_folder

LAYER = "model.layers.1.self_attn.q_proj"
MATRIX = f"{LAYER}.input_rotation"


def rotated_in(folder):
    return {name.removesuffix(".input_rotation") for name in tensors_in(folder) if name.endswith(".input_rotation")}


def test_the_export_is_what_vllms_loader_asks_for(quantized, model):
    result = quantized("llama", "recipe.algorithm=online_rotation", recipe="mxfp4")
    matrix = tensors_in(result.model_path)[MATRIX]
    assert matrix.dtype == torch.int8
    assert matrix.tolist() == scipy.linalg.hadamard(32).tolist()
    [entry] = config_of(result.model_path)["quantization_config"]["algo_config"]
    assert (entry["name"], entry["rotation_size"]) == ("rotation", 32)
    assert set(entry["online_config"]["online_rotation_layers"]) == rotated_in(result.model_path)
    assert len(rotated_in(result.model_path)) == 14
    assert result.calibration.samples in (0, None)
    predicted = plan_of(model(), "recipe=mxfp4", "recipe.algorithm=online_rotation").export_bytes
    assert predicted == pytest.approx(result.size.export_bytes, rel=0.005)


def test_it_lowers_the_error_of_activations_with_outliers(quantized, model, tmp_path):
    source = shutil.copytree(model(), tmp_path / "source")

    def add_outliers(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::32] *= 12

    edit_tensors(source, add_outliers)
    plain = quantized(source, recipe="mxfp4")
    assert quantized(source, "recipe.algorithm=online_rotation", recipe="mxfp4").fidelity.kl < plain.fidelity.kl


@pytest.mark.parametrize("chain", ["[rotation,balance,online_rotation,clip,gptq]", "[awq,online_rotation,gptaq]"])
def test_it_chains_with_the_other_algorithms(chain, quantized):
    result = quantized("llama", f"recipe.algorithm={chain}", recipe="mxfp4")
    assert result.fidelity.kl < quantized("llama", "recipe.algorithm=online_rotation", recipe="mxfp4").fidelity.kl
    sample = list(range(3, 40))
    theirs = reload_with_quark(result.model_path)(torch.tensor([sample])).logits[0]
    assert torch.equal(export_logits(result, sample), theirs)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["engine=sglang"], "SGLang does not run it"),
        (["recipe.scheme=uint4_wo_32"], "only for attention and dense MLPs in MXFP4"),
    ],
)
def test_it_is_left_out_where_the_engine_would_not_load_it(words, reason, plan, model):
    answer = plan("recipe=mxfp4_tuned", "gpu=mi355x", f"model={model()}", *words)
    assert answer["supported"]
    assert "online_rotation" not in answer["recipe"]["algorithm"]
    assert reason in " ".join(answer["warnings"])


def test_experts_and_mixers_are_left_as_they_are(quantized):
    result = quantized("granitemoehybrid", recipe="mxfp4_tuned")
    rotated = rotated_in(result.model_path)
    assert rotated
    assert all(".self_attn." in name for name in rotated)
    assert any(warning.startswith("online_rotation leaves out") for warning in result.warnings)


def forget_the_layer(config):
    config["quantization_config"]["algo_config"][0]["online_config"]["online_rotation_layers"].remove(LAYER)


def forget_the_entry(config):
    del config["quantization_config"]["algo_config"][0]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(MATRIX)), "its matrix is missing"),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors[MATRIX][3].neg_()), "not Sylvester's"),
        (lambda folder: edit_json(folder / "config.json", forget_the_layer), "does not say to rotate"),
        (lambda folder: edit_json(folder / "config.json", forget_the_entry), "does not say to rotate"),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.weight"].bitwise_xor_(0x88)), "further"),
    ],
)
def test_verification_finds_a_rotation_that_is_lost_or_wrong(change, fault, quantized, model, tmp_path):
    folder = shutil.copytree(quantized("llama", recipe="mxfp4_tuned").model_path, tmp_path / "export")
    source = read_folder(model())
    assert format_named("quark").check(folder, source, catalog.engine("vllm"), 1, None).faults == ()
    change(folder)
    assert fault in text_of(format_named("quark").check(folder, source, catalog.engine("vllm"), 1, None).faults)


def test_quarks_own_shared_matrix_is_an_engines_limit_and_no_damage(quantized, model, tmp_path):
    folder = shutil.copytree(quantized("llama", recipe="mxfp4_tuned").model_path, tmp_path / "export")

    def share(tensors):
        for name in rotated_in(folder):
            tensors["model.shared_input_rotation_32"] = tensors.pop(f"{name}.input_rotation")

    edit_tensors(folder, share)
    [fault] = format_named("quark").check(folder, read_folder(model()), catalog.engine("vllm"), 1, None).faults
    assert fault.message == "vLLM reads only each layer's own rotation."


def test_verify_says_that_sglang_cannot_serve_it(quantized, cli):
    done = cli("verify", quantized("llama", recipe="mxfp4_tuned").model_path, "--engine", "sglang")
    assert done.code != 0
    assert "which SGLang does not do" in " ".join((done.out + done.err).split())
