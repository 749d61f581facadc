"""An export holds the values of the Quark export, and the compressed-tensors package reads them so."""

from pathlib import Path

import pytest
import torch
from compressed import (
    FORMAT,
    NO_KV,
    assert_transformers_predicts_what_we_measured,
    our_logits,
    write,
)
from gpu_check import Job, compare
from helpers import bytes_in, config_of, dequantized, tensors_in
from hypothesis import given
from hypothesis import strategies as st
from plans import plan_of
from quantized_sources import bytes_of, save_release
from stand_in_device import stand_in_gpus

from hyperquant.config import catalog
from hyperquant.formats import shards
from hyperquant.formats.compressed_tensors import layout, stored_as
from hyperquant.formats.compressed_tensors.exporter import repack
from hyperquant.formats.shard_sizes import layer_tensors
from hyperquant.model.expansion.compressed_groups import Group, group_for, scheme_of
from hyperquant.model.folder import read_folder
from hyperquant.model.storage import stored_tensors
from hyperquant.schemes.dequantize import dequantize

SCHEMES = catalog.formats()["compressed_tensors"].schemes
LONG = pytest.mark.long
QUICK = ("fp8", "fp8_block", "ptpc_int8", "uint4_wo_32", "nvfp4", "int8_wo_128", "int4_128_fp8")
# compressed-tensors takes a single column of blocks for a scale on each row.
WIDE = {"hidden_size": 256, "num_hidden_layers": 1}
AS_QUARK = ("recipe.export.format=safetensors", "gpu=mi355x")


def weights_of(exporter, folder):
    model = exporter.whole_model(Path(folder))
    return {name: weight for name, weight in model.named_parameters() if name.endswith("weight")}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [pytest.param(name, marks=() if name in QUICK else LONG) for name in SCHEMES])
def test_transformers_loads_the_weights_and_predicts_the_logits_that_we_measured(scheme, model):
    folder = Path("export")
    exporter = write(model(**WIDE), folder, f"recipe.scheme={scheme}", "engine=transformers", NO_KV)
    share = 1.0 if catalog.schemes()[scheme].activations else 0.1
    loaded = dict(assert_transformers_predicts_what_we_measured(exporter, folder, share).named_parameters())
    for name, weight in weights_of(exporter, folder).items():
        # It multiplies by the scales in BF16.
        torch.testing.assert_close(loaded[name].to(weight), weight, rtol=2**-6, atol=0)

    stored = read_folder(folder).tensors
    for layer in exporter.plan.selection.schemes:
        found = {name: (t.dtype, t.shape) for name, t in stored.items() if name.startswith(f"{layer.name}.")}
        predicted = layer_tensors(layer, scheme, "BF16", stored_as)
        assert found == {name: (tensor.dtype, tensor.shape) for name, tensor in predicted.items()}
    written = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    # Only the length of each header's entry is estimated.
    assert exporter.plan.export_bytes == pytest.approx(written, abs=12 * len(stored))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("llama", ["recipe=int4_gptq", "recipe.layers={*down_proj:fp8,*o_proj:mxfp4}", "recipe.kv_cache=fp8"]),
        ("granitemoe", ["recipe.scheme=nvfp4", "recipe.exclude_layers=[*0.self_attn]"]),
        pytest.param("phi3", ["recipe=fp8"], marks=LONG),
        pytest.param("llama", ["recipe=int4_tuned"], marks=LONG),
        pytest.param("llama", ["recipe=nvfp4_tuned"], marks=LONG),
        pytest.param("llama", ["recipe=int4_awq"], marks=LONG),
        pytest.param("mixtral", ["recipe.scheme=int4_wo_32", "recipe.algorithm=[rotation,gptaq]"], marks=LONG),
        pytest.param("qwen2", ["recipe.scheme=mxfp8", "recipe.algorithm=[smoothquant,gptq]"], marks=LONG),
        pytest.param("qwen3", ["recipe.scheme=fp8_block", "recipe.kv_cache=fp8"], marks=LONG),
    ],
)
def test_it_computes_what_the_quark_export_does(model_type, words, model):
    ours = write(model(model_type), Path("ours"), *words)
    quarks = write(model(model_type), Path("quarks"), *words, *AS_QUARK)
    # NVFP4's second scales are stored as reciprocals, which may move a rare weight to the next value in BF16.
    tolerance = {"rtol": 2**-7 if "nvfp4" in words[0] else 0, "atol": 0}
    torch.testing.assert_close(weights_of(ours, "ours"), weights_of(quarks, "quarks"), **tolerance)
    if not tolerance["rtol"]:
        assert torch.equal(our_logits(ours, Path("ours")), our_logits(quarks, Path("quarks")))


@given(name=st.sampled_from(SCHEMES), rows=st.integers(1, 20), groups=st.integers(1, 3), seed=st.integers(0, 99))
def test_any_codes_keep_their_values(name, rows, groups, seed):
    scheme = catalog.schemes()[name]
    generator = torch.Generator().manual_seed(seed)
    shape = (8 * rows, 128 * groups)
    types = {"I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}
    tensors = {}
    for suffix, header in stored_tensors(scheme, *shape, "F32").items():
        value = torch.rand(header.shape, generator=generator) + 0.5
        if header.dtype == "I32":
            value = torch.randint(-(2**31), 2**31, header.shape, generator=generator)
        elif header.dtype in types:
            value *= 100
        if "zero_point" not in suffix or scheme.weights == "uint4":
            tensors[suffix] = value.to(types.get(header.dtype, torch.float32))
    repacked = dequantize(layout.encoding(scheme, shape), repack(scheme, tensors, *shape))
    torch.testing.assert_close(repacked, dequantized(scheme, tensors), rtol=3e-7 * scheme.two_stage, atol=0)


PRESETS = {
    "FP8": "fp8",
    "FP8_DYNAMIC": "ptpc_fp8",
    "FP8_BLOCK": "fp8_block",
    "MXFP8": "mxfp8",
    "W8A8": "ptpc_int8",
    "W8A16": "int8_wo_128",
    "W4AFP8": "int4_128_fp8",
    "W4A16": "int4_wo_128",
    "W4A16_ASYM": "uint4_wo_128",
    "MXFP4A16": "mxfp4_weight_only",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
}


@pytest.mark.parametrize(("preset", "name"), PRESETS.items())
def test_a_scheme_is_declared_as_the_packages_own_preset(preset, name):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    scheme = catalog.schemes()[name]
    ours = quantization.QuantizationScheme(**group_for(scheme, ["Linear"]))
    theirs = quantization.preset_name_to_scheme(preset, ["Linear"])
    left_out = {"format": True, "weights": {"observer"}, "input_activations": {"observer"}}
    assert ours.model_dump(exclude=left_out) == theirs.model_dump(exclude=left_out)
    assert scheme_of(Group(**theirs.model_dump()), ours.format) == scheme


@pytest.mark.slow
def test_transformers_rounds_the_cache_with_our_scales_and_finds_overrides_and_exclusions(model):
    words = ["recipe.layers={*shared_expert:uint4_wo_32,*.experts:int4_wo_32}", "recipe.exclude_layers=[*0.self_attn]"]
    exporter = write(model("qwen2_moe"), Path("export"), *words, "recipe.kv_cache=fp8", "engine=transformers")
    loaded = assert_transformers_predicts_what_we_measured(exporter, Path("export"))
    attention = loaded.model.layers[0].self_attn
    assert attention.k_scale.item() == tensors_in("export")["model.layers.0.self_attn.k_scale"].item() < 0.1
    assert config_of("export")["quantization_config"]["format"] == "mixed-precision"


def test_a_job_is_measured_and_served_as_a_quark_export_is(quantized, model, task_dir, cli):
    words = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[read]", "recipe.evaluation.limit=4"]
    ours = quantized("llama", FORMAT, *words)
    quarks = quantized("llama", *words)
    assert ours.status == "done"
    assert (ours.fidelity.kl, ours.layer_errors) == (quarks.fidelity.kl, quarks.layer_errors)
    assert ours.recovery == quarks.recovery
    assert ours.serve_command.endswith(f"vllm serve {ours.model_path} --kv-cache-dtype fp8")
    assert cli("verify", ours.run_folder, "--source", model(), "--gpu", "h100").code == 0
    assert "compressed-tensors: fp8 in 14 layers, an FP8 KV cache" in cli("inspect", ours.model_path).out


def test_a_search_mixes_schemes_within_its_size(quantized, model):
    smallest = plan_of(model(), "recipe=auto", FORMAT, "recipe.goal.max_gb=1").export_bytes
    words = [FORMAT, "recipe.algorithm=[]", f"recipe.goal.max_gb={1.15 * smallest / 1e9}"]
    result = quantized("llama", *words, recipe="auto")
    assert smallest < result.size.export_bytes <= 1.15 * smallest
    assert len(config_of(result.model_path)["quantization_config"]["config_groups"]) > 1


def weights_in(run):
    return {name: data for name, data in bytes_in(Path(run, "model")).items() if name != "README.md"}


@pytest.fixture
def job(model, text):
    words = ["recipe=fp8", FORMAT, "recipe.layers={*.experts:uint4_wo_32}", "gpu=h100", f"model={model('granitemoe')}"]
    return [*words, *text, "recipe.evaluation.text=null", "recipe.calibration.batch_size=4"]


@pytest.mark.slow
def test_a_stopped_job_ends_with_the_same_bytes(job, cli, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    assert cli(*job, "output_dir=unbroken").code == 0
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_write_index", press_ctrl_c)
        assert cli(*job, "output_dir=run").code == 130
    assert "Going on from an earlier run" in cli(*job, "output_dir=run").err
    assert weights_in("run") == weights_in("unbroken")


@LONG
def test_two_workers_write_the_bytes_that_one_does(job, cli):
    assert cli(*job, "output_dir=one").code == 0
    assert cli(*job, "output_dir=two", "workers=2").code == 0
    assert weights_in("two") == weights_in("one")


@LONG
def test_a_gpu_gives_the_cpus_bytes(model, tmp_path):
    words = (FORMAT, "recipe.layers={*0.mlp:uint4_wo_32,*1.mlp:nvfp4,*0.self_attn.o_proj:int4_wo_32}")
    with stand_in_gpus():
        assert compare(Job("llama", "fp8", words), tmp_path / "runs", model()).same_bytes


@LONG
def test_a_sweep_keeps_the_formats_apart(model, text, cli):
    words = ["recipe=ptpc_fp8", "recipe.export.format=safetensors,compressed-tensors", "gpu=h100", f"model={model()}"]
    assert cli("-m", *words, *text, "output_dir=sweep").code == 0
    methods = [config_of(folder)["quantization_config"]["quant_method"] for folder in Path("sweep").glob("*/model")]
    assert sorted(methods) == ["compressed-tensors", "quark"]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["block_fp8", pytest.param("int4", marks=LONG)])
def test_a_quantized_source_gives_the_export_of_its_expansion(storage, model):
    source, expansion = save_release(model(), Path("release"), storage)
    write(source, Path("of_source"), "recipe.scheme=nvfp4")
    write(expansion, Path("of_expansion"), "recipe.scheme=nvfp4")
    assert bytes_of(tensors_in("of_source")) == bytes_of(tensors_in("of_expansion"))
    assert config_of("of_source") == config_of("of_expansion")
