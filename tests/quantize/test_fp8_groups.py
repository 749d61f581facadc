"""Exports in fp8_block and mxfp8, which Quark cannot make."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import config_of, dequantized, edit_tensors, tensors_in
from plain_quark import reload_with_quark
from plans import calibration_samples, export_logits, kl_on, plan_of, source_logits
from tiny_families import save_family

from hyperquant.config import catalog
from hyperquant.formats.quark import stored_as
from hyperquant.formats.shard_sizes import layer_tensors
from hyperquant.model.folder import read_folder

BOTH = ["fp8_block", "mxfp8"]
SAMPLE = list(range(2, 40))
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def dense(model):
    """Its k and v fill a block, which those of the usual tiny model do not."""
    return model("qwen2", num_key_value_heads=4)


@pytest.fixture
def experts(model):
    return model("mixtral", num_key_value_heads=4)


def decoded(folder, layer, scheme):
    tensors = tensors_in(folder)
    stored = {"weight": tensors[f"{layer}.weight"], "weight_scale": tensors[f"{layer}.weight_scale"]}
    return dequantized(catalog.schemes()[scheme], stored)


@pytest.mark.parametrize(("engine", "scale"), [("vllm", "weight_scale"), ("sglang", "weight_scale_inv")])
@pytest.mark.parametrize("scheme", BOTH)
def test_an_export_is_what_the_plan_predicts_and_suits_only_its_engine(scheme, engine, scale, quantized, experts, cli):
    result = quantized(experts, f"engine={engine}", recipe=scheme)
    written = read_folder(Path(result.model_path)).tensors
    assert f"model.layers.0.block_sparse_moe.experts.3.w2.{scale}" in written
    assert f"model.layers.1.self_attn.k_proj.{scale}" in written
    assert 0 < result.fidelity.kl < 0.01

    plan = plan_of(experts, f"recipe={scheme}", f"engine={engine}")
    predicted = dict(plan.source.tensors)
    for layer in plan.selection.schemes:
        predicted.update(layer_tensors(layer, scheme, "BF16", lambda *layer: stored_as(plan, *layer)))
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in written.items()} == {
        name: (tensor.dtype, tensor.shape) for name, tensor in predicted.items()
    }

    summary = json.loads(cli("inspect", result.model_path, "--json").out)
    assert summary["quantization"] == f"Quark: {scheme} in 32 layers"
    assert summary["parameters"] == read_folder(experts).parameters
    for other in ("vllm", "sglang"):
        done = cli("verify", result.model_path, "--source", experts, "--engine", other, "--gpu", "mi355x")
        assert (done.code == 0, "reads these scales as" in done.out) == (other == engine, other != engine)


@pytest.mark.parametrize("scheme", BOTH)
def test_the_engine_changes_no_number(scheme, quantized, experts):
    for_vllm = quantized(experts, "engine=vllm", recipe=scheme)
    for_sglang = quantized(experts, "engine=sglang", recipe=scheme)
    assert torch.equal(export_logits(for_vllm, SAMPLE), export_logits(for_sglang, SAMPLE))


def test_sglang_is_told_that_every_mxfp8_layer_is_in_blocks_of_one_row(quantized, tmp_path):
    words = ["engine=sglang", "recipe.kv_cache=fp8", "recipe.layers={*0.mlp:fp8_block}"]
    config = config_of(quantized(save_family(tmp_path / "source", "gemma3"), "recipe.scheme=mxfp8", *words).model_path)[
        "quantization_config"
    ]
    overrides = config["layer_quant_config"]
    for layer in (config["global_quant_config"], overrides["*k_proj"], config["kv_cache_quant_config"]["*v_proj"]):
        weight = layer["weight"]
        assert (weight["qscheme"], weight["block_size"], weight["scale_type"]) == (
            "per_block",
            [1, 32],
            "float8_e8m0fnu",
        )
    assert overrides["language_model.model.layers.0.mlp.down_proj"]["weight"]["block_size"] == [128, 128]


def test_quark_decodes_our_blocks_as_we_do(quantized, dense):
    result = quantized(dense, recipe="fp8_block")
    tensors = tensors_in(result.model_path)
    theirs = torch.ops.quark.dequantize_fp8_per_block(
        tensors[f"{DOWN}.weight"], tensors[f"{DOWN}.weight_scale"], [128, 128]
    )
    assert torch.equal(decoded(result.model_path, DOWN, "fp8_block"), theirs)
    # The two round their activations independently, so the yardstick is what quantization itself changes.
    ours = export_logits(result, SAMPLE)
    reloaded = reload_with_quark(result.model_path)(torch.tensor([SAMPLE])).logits[0]
    assert (reloaded - ours).abs().mean() < (source_logits(dense, SAMPLE) - ours).abs().mean()


@pytest.mark.parametrize("scheme", BOTH)
def test_fidelity_counts_the_rounding_of_activations(scheme, quantized, dense, tmp_path):
    result = quantized(dense, recipe=scheme)
    layers = [name.removesuffix(".weight_scale") for name in tensors_in(result.model_path) if "weight_scale" in name]

    def round_weights(tensors):
        for layer in layers:
            tensors[f"{layer}.weight"] = decoded(result.model_path, layer, scheme).bfloat16()

    weights_alone = shutil.copytree(dense, tmp_path / "rounded")
    edit_tensors(weights_alone, round_weights)
    exact = source_logits(dense, SAMPLE).float()
    of_weights = (source_logits(weights_alone, SAMPLE) - exact).square().mean()
    of_both = (export_logits(result, SAMPLE) - exact).square().mean()
    assert 1.3 * of_weights < of_both < 3 * of_weights


def test_a_short_last_block_and_the_head_as_overrides(quantized, model):
    source = model("llama", hidden_size=192)
    result = quantized(source, "recipe.layers={*down_proj:fp8_block,*self_attn:mxfp8}")
    tensors = tensors_in(result.model_path)
    assert tensors[f"{DOWN}.weight_scale"].shape == (2, 2)
    assert tensors["model.layers.0.self_attn.k_proj.weight_scale"].shape == (96, 6)
    assert "model.layers.0.mlp.up_proj.input_scale" in tensors
    assert result.fidelity.kl < 0.02

    result = quantized("llama", "engine=transformers", "recipe.layers={lm_head:fp8_block}", recipe="ptpc_fp8")
    tensors = tensors_in(result.model_path)
    assert tensors["lm_head.weight_scale"].shape == (3, 1)
    assert torch.equal(tensors["model.embed_tokens.weight"], tensors_in(model("llama"))["model.embed_tokens.weight"])


@pytest.mark.parametrize("scheme", BOTH)
@pytest.mark.parametrize(("algorithm", "most"), [("[rotation,smoothquant]", 1.5), ("[balance,clip,gptq]", 0.7)])
def test_an_algorithm_works(algorithm, most, scheme, quantized, dense, text):
    seen = calibration_samples(dense, text)
    plain = kl_on(seen, quantized(dense, recipe=scheme), dense)
    kl = kl_on(seen, quantized(dense, f"recipe.algorithm={algorithm}", recipe=scheme), dense)
    assert plain != kl < most * plain


def test_gptq_exports_the_scales_that_it_rounded_to(quantized, experts):
    words = ["recipe.layers={*self_attn:fp8_block}", "recipe.algorithm=gptq"]
    ours = tensors_in(quantized(experts, *words, recipe="mxfp4").model_path)
    plain = tensors_in(quantized(experts, "engine=vllm", recipe="fp8_block").model_path)
    layers = [name.removesuffix(".weight_scale") for name in ours if "self_attn" in name and "scale" in name]
    assert len(layers) == 8
    for layer in layers:
        assert torch.equal(ours[f"{layer}.weight_scale"], plain[f"{layer}.weight_scale"])
        assert not torch.equal(ours[f"{layer}.weight"].float(), plain[f"{layer}.weight"].float())


def test_a_search_chooses_them_where_they_fit(quantized, model):
    goal = ["recipe.goal.schemes=[fp8_block,mxfp8]", "recipe.goal.max_gb=0.00042"]
    result = quantized("llama", *goal, recipe="auto")
    assert {group.chosen for group in result.search.sensitivity} >= {"fp8_block", "mxfp8"}
    assert tensors_in(result.model_path)["model.layers.0.self_attn.k_proj.weight_scale"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("scheme", "change", "fault"),
    [
        ("fp8_block", lambda scales: 1 / scales, "further from the source"),
        ("fp8_block", lambda scales: scales * torch.tensor([1, 1.2]), "further from the source"),
        ("fp8_block", lambda scales: scales * torch.nan, "is NaN"),
        ("fp8_block", lambda scales: scales * 0, "zero or negative"),
        ("fp8_block", lambda scales: scales[:, :1].clone(), "but the config declares F32 [1, 2]"),
        ("fp8_block", lambda _: None, "weight_scale: This tensor is missing"),
        ("mxfp8", lambda scales: scales + 1, "further from the source"),
        ("mxfp8", lambda scales: scales.fill_(255), "is NaN"),
        ("mxfp8", lambda scales: scales.float(), "but the config declares U8"),
    ],
)
def test_verify_finds_bad_scales(scheme, change, fault, quantized, dense, cli, tmp_path):
    export = shutil.copytree(quantized(dense, "engine=sglang", recipe=scheme).model_path, tmp_path / "export")

    def plant(tensors):
        changed = change(tensors.pop(f"{DOWN}.weight_scale_inv"))
        if changed is not None:
            tensors[f"{DOWN}.weight_scale_inv"] = changed

    edit_tensors(export, plant)
    report = json.loads(cli("verify", export, "--source", dense, "--engine", "sglang", "--json").out)
    [found] = report["faults"]
    assert found["where"].startswith(DOWN)
    assert fault in f"{found['where']}: {found['message']}"


def test_verify_takes_mxfp8_as_the_ocp_standard_rounds_it(quantized, dense, cli, tmp_path):
    export = shutil.copytree(quantized(dense, recipe="mxfp8").model_path, tmp_path / "export")
    groups = tensors_in(dense)[f"{DOWN}.weight"].float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1).log2().floor() - 8).exp2()
    codes = (groups / scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn)
    theirs = {f"{DOWN}.weight": codes, f"{DOWN}.weight_scale": scales.to(torch.float8_e8m0fnu)}
    edit_tensors(export, lambda tensors: tensors.update(theirs))
    done = cli("verify", export, "--source", dense)
    assert done.code == 0, done.out
