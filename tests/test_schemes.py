"""Every scheme, against Quark used alone."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import config_of, edit_tensors, tensors_in
from plain_quark import export_with_quark, reload_with_quark

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.core.conf import read_conf
from hyperquant.formats.quark.verify import Contents, verify
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.planning.verdict import judge
from hyperquant.runtime.devices import fast_cpu_linear
from hyperquant.runtime.reload import Reloaded
from hyperquant.schemes.dequantize import dequantize

# transformers is the one engine that takes nearly every scheme.
NO_ENGINE_LOADS = {"int4_fp8"}
SCHEMES = sorted(catalog.schemes().keys() - NO_ENGINE_LOADS)


def words_for(scheme):
    return [f"recipe.scheme={scheme}", "engine=vllm" if scheme == "nvfp4" else "engine=transformers"]


def calibration_samples(source, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with open(text[0].partition("=")[2]) as file:  # noqa: PTH123
        return [tokenizer.encode(json.loads(line)["text"]) for line in file]


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name


def our_logits(export, source, sample):
    source = read_folder(source)
    reloaded = Reloaded(read_folder(export), source, anatomy_of(source), torch.device("cpu"), False)
    return next(reloaded.logits([sample], lambda: None))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_plain_quarks_tensors_and_predictions(scheme, quantized, model, text, tmp_path):
    source = model("mistral")
    result = quantized("mistral", *words_for(scheme))
    export = tmp_path / result.model_path
    samples = calibration_samples(source, text)
    with fast_cpu_linear():
        export_with_quark(source, tmp_path / "quark", scheme, samples, kv_cache_scheme="fp8")

    assert_same_tensors(tensors_in(export), tensors_in(tmp_path / "quark"))
    assert config_of(export)["quantization_config"] == config_of(tmp_path / "quark")["quantization_config"]
    theirs = reload_with_quark(export)(torch.tensor(samples[:1])).logits[0]
    assert torch.equal(our_logits(export, source, samples[0]), theirs)
    assert 0 < result.fidelity.kl < 0.5

    assert verify(Contents(read_folder(tmp_path / "quark"), read_folder(source))).faults == ()
    request = request_from(["recipe=fp8", "gpu=mi355x", f"model={source}", *words_for(scheme)])
    assert judge(request).plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8"])
def test_fp8_gives_plain_quarks_bytes_for_weights_of_any_size(scheme, dtype, quantized, model, text, tmp_path):
    source = shutil.copytree(model("mistral", dtype=dtype), tmp_path / "source")

    def spread(tensors):
        weight = tensors["model.layers.1.mlp.down_proj.weight"]
        weight *= torch.logspace(-9, 0, weight.shape[1]).to(dtype)
        weight *= torch.logspace(-20 if dtype == torch.bfloat16 else -1, 1, len(weight)).to(dtype)[:, None]
        weight[3] = 0

    edit_tensors(source, spread)
    result = quantized(source, *words_for(scheme), "recipe.evaluation.text=null")
    with fast_cpu_linear():
        export_with_quark(source, tmp_path / "quark", scheme, calibration_samples(source, text), kv_cache_scheme="fp8")
    assert_same_tensors(tensors_in(result.model_path), tensors_in(tmp_path / "quark"))


@pytest.mark.parametrize("nans", [False, True])
def test_every_fp8_code_is_decoded_as_torch_does(nans):
    codes = torch.tensor([[code for code in range(256) if nans or code & 127 != 127]], dtype=torch.uint8)
    stored = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.3)}
    expected = stored["weight"].float() * stored["weight_scale"]
    torch.testing.assert_close(dequantize(catalog.schemes()["fp8"], stored), expected, rtol=0, atol=0, equal_nan=True)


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


def test_layers_override_the_scheme_and_the_last_pattern_wins(quantized, model, tmp_path):
    layers = "recipe.layers={*mlp*:int4_wo_32,*down_proj:ptpc_int8,model.layers.1.self_attn:ptpc_fp8}"
    export = tmp_path / quantized("llama", layers).model_path
    tensors = tensors_in(export)
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.int32
    assert tensors["model.layers.0.mlp.down_proj.weight"].dtype == torch.int8
    assert tensors["model.layers.0.self_attn.k_proj.weight_scale"].shape == ()
    assert tensors["model.layers.1.self_attn.k_proj.weight_scale"].shape == (64,)
    sample = list(range(2, 30))
    theirs = reload_with_quark(export)(torch.tensor([sample])).logits[0]
    assert torch.equal(our_logits(export, model("llama"), sample), theirs)


def test_a_tokens_rounding_does_not_depend_on_its_neighbours():
    from hyperquant.quantize.quark_adapter.specs import layer_config
    from hyperquant.runtime.reload import _rounding

    round_tokens = _rounding(layer_config("ptpc_int8").input_tensors, None, torch.device("cpu"))
    tokens = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 3, 6)[:, None]
    alone = torch.cat([round_tokens(token[None]) for token in tokens])
    assert torch.equal(round_tokens(tokens), alone)
    assert torch.equal(round_tokens(tokens.view(2, 3, 32)).view(6, 32), alone)


@pytest.mark.parametrize("rows", [1, 5, 200])
def test_the_fast_cpu_product_is_the_rounded_exact_one(rows):
    torch.manual_seed(rows)
    x, weight, bias = (torch.randn(*shape).bfloat16() for shape in ((1, rows, 512), (3000, 512), (3000,)))
    with fast_cpu_linear():
        product = torch.nn.functional.linear(x, weight, bias)
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(product.double(), exact, rtol=2**-7, atol=0.07)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's list of CPU features")
def test_the_fast_cpu_product_is_taken_where_the_cpu_has_no_bf16():
    features = set(Path("/proc/cpuinfo").read_text().split())
    if features & {"avx512_bf16", "avx_ne_convert", "bf16"}:
        pytest.skip("this CPU has BF16 instructions")
    native = torch.nn.functional.linear
    with fast_cpu_linear():
        assert torch.nn.functional.linear is not native
    assert torch.nn.functional.linear is native
