"""Every scheme, against Quark used alone."""

import shutil

import pytest
import torch
from helpers import config_of, edit_tensors, tensors_in
from plain_quark import export_with_quark, reload_with_quark
from plans import calibration_samples, export_logits

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.core.conf import read_conf
from hyperquant.formats.checks.report import verify_contents
from hyperquant.formats.quark.contents import Contents
from hyperquant.jobs.planner import judge
from hyperquant.model.folder import read_folder
from hyperquant.runtime.cpu_products import fast_cpu_linear

# transformers is the one engine that takes nearly every scheme.
NO_ENGINE_LOADS = {"int4_fp8"}
# test_fp8_groups.py has these.
QUARK_CANNOT_MAKE = {"fp8_block", "mxfp8"}
# It needs wider layers, which test_compressed_export.py gives it.
TOO_WIDE = {"int4_128_fp8"}
SCHEMES = sorted(catalog.schemes().keys() - NO_ENGINE_LOADS - QUARK_CANNOT_MAKE - TOO_WIDE)


def words_for(scheme):
    # Quark rounds keys before RoPE, so test_as_served.py judges the KV cache by transformers' own.
    engine = "engine=vllm" if scheme == "nvfp4" else "engine=transformers"
    return [f"recipe.scheme={scheme}", engine, "recipe.kv_cache=null"]


def with_equal_extremes(tensors):
    """Quark scales each layer alone, and we a fused group as one. The two agree if the layers' extremes do."""
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            weight[0, :2] = torch.tensor([0.5, -0.5])


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    folder = shutil.copytree(model("mistral"), tmp_path_factory.mktemp("equal") / "source")
    edit_tensors(folder, with_equal_extremes)
    return folder


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_plain_quarks_tensors_and_predictions(scheme, quantized, source, text, tmp_path):
    result = quantized(source, *words_for(scheme))
    export = tmp_path / result.model_path
    samples = calibration_samples(source, text)
    with fast_cpu_linear():
        export_with_quark(source, tmp_path / "quark", scheme, samples)

    assert_same_tensors(tensors_in(export), tensors_in(tmp_path / "quark"))
    assert config_of(export)["quantization_config"] == config_of(tmp_path / "quark")["quantization_config"]
    theirs = reload_with_quark(export)(torch.tensor(samples[:1])).logits[0]
    assert torch.equal(export_logits(result, samples[0]), theirs)
    assert 0 < result.fidelity.kl < 0.5

    assert verify_contents(Contents(read_folder(tmp_path / "quark"), read_folder(source))).faults == ()
    assert verify_contents(Contents(read_folder(tmp_path / "quark"), None)).faults == ()
    request = request_from(["recipe=fp8", "gpu=mi355x", f"model={source}", *words_for(scheme)])
    assert judge(request).plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "int4_wo_32"])
def test_one_step_gives_plain_quarks_bytes_for_weights_of_any_size(scheme, dtype, quantized, model, text, tmp_path):
    source = shutil.copytree(model("mistral", dtype=dtype), tmp_path / "source")

    def spread(tensors):
        weight = tensors["model.layers.1.mlp.down_proj.weight"]
        weight *= torch.logspace(-9, 0, weight.shape[1]).to(dtype)
        weight *= torch.logspace(-20 if dtype == torch.bfloat16 else -1, 1, len(weight)).to(dtype)[:, None]
        weight[3] = 0
        with_equal_extremes({name: tensor for name, tensor in tensors.items() if tensor is not weight})

    edit_tensors(source, spread)
    result = quantized(source, *words_for(scheme), "recipe.evaluation.text=null")
    with fast_cpu_linear():
        export_with_quark(source, tmp_path / "quark", scheme, calibration_samples(source, text))
    assert_same_tensors(tensors_in(result.model_path), tensors_in(tmp_path / "quark"))


def test_int4_fp8_is_made_for_experts(quantized):
    result = quantized("mixtral", "recipe.layers={*experts*:int4_fp8}")
    expert = tensors_in(result.model_path)["model.layers.0.block_sparse_moe.experts.0.w1.weight"]
    assert expert.dtype == torch.int32
    assert result.fidelity.kl < 0.5


def test_we_know_every_scheme_that_quark_lists():
    from quark.torch import LLMTemplate

    table = read_conf("schemes")
    known = {*table["schemes"], *table["aliases"], *table["unexportable"]}
    assert set(LLMTemplate.get_supported_schemes()) <= known


def test_layers_override_the_scheme_and_the_last_pattern_wins(quantized):
    layers = "recipe.layers={*mlp*:int4_wo_32,*down_proj:ptpc_int8,model.layers.1.self_attn:ptpc_fp8}"
    result = quantized("llama", layers, "recipe.kv_cache=null")
    export = result.model_path
    tensors = tensors_in(export)
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.int32
    assert tensors["model.layers.0.mlp.down_proj.weight"].dtype == torch.int8
    assert tensors["model.layers.0.self_attn.k_proj.weight_scale"].shape == ()
    assert tensors["model.layers.1.self_attn.k_proj.weight_scale"].shape == (64,)
    sample = list(range(2, 30))
    theirs = reload_with_quark(export)(torch.tensor([sample])).logits[0]
    assert torch.equal(export_logits(result, sample), theirs)
