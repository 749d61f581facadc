"""NF4 and ONNX for real, and all about GGUF that needs no llama.cpp."""

import json
import shutil
from pathlib import Path

import gguf
import numpy
import pytest
import torch
import transformers
from helpers import edit_tensors

from hyperquant.config.compose import request_from
from hyperquant.formats import format_for
from hyperquant.formats.gguf.verify import check_tensors
from hyperquant.planning.verdict import judge
from hyperquant.runtime.source import Workbench

SAMPLE = [0, *range(200, 240)]
ONNX = ("recipe.export.format=onnx", "recipe.kv_cache=null")


def plan_of(source, *words):
    verdict = judge(request_from(["gpu=mi355x", f"model={source}", *words]))
    assert verdict.reasons == []
    return verdict.plan


def format_of(result):
    plan = plan_of(result.model, f"recipe={result.run_folder}/recipe.yaml")
    return format_for(Workbench(plan, None, Path()), plan)


@pytest.mark.parametrize(
    ("model_type", "excluded"), [("llama", "[]"), ("qwen2", "[*1.mlp]"), ("granitemoe", "[*experts*]")]
)
def test_transformers_loads_nf4_and_predicts_what_we_measured(model_type, excluded, quantized):
    result = quantized(model_type, f"recipe.exclude_layers={excluded}", recipe="nf4")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(result.model_path, output_loading_info=True)
    assert not any(report.values())
    writer = format_of(result)
    assert sum(type(part).__name__ == "Linear4bit" for part in loaded.modules()) == len(writer.plan.selection.schemes)
    ours = next(writer.logits(Path(result.model_path), [SAMPLE], lambda: None)).float()
    effect = (ours - next(writer.source_logits([SAMPLE], lambda: None))).norm()
    assert (ours - loaded(torch.tensor([SAMPLE])).logits[0]).norm() < 0.3 * effect
    assert (result.engine, 0 < result.fidelity.kl < 0.1) == ("transformers", True)
    assert writer.plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.03)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight.absmax"),
        lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].add_(0x33),
        lambda tensors: tensors["model.norm.weight"].add_(1),
    ],
)
def test_a_damaged_nf4_export_is_caught(damage, quantized, tmp_path):
    result = quantized("llama", "recipe.exclude_layers=[]", recipe="nf4")
    edit_tensors(shutil.copytree(result.model_path, tmp_path / "copy"), damage)
    assert len(format_of(result).verify(tmp_path / "copy").faults) == 1


@pytest.mark.parametrize(("model_type", "scheme"), [("llama", "int8"), ("qwen3", "fp8")])
def test_onnx_runtime_runs_the_graph_on_any_shape(model_type, scheme, quantized, model):
    import onnxruntime

    words = [f"recipe.scheme={scheme}", "recipe.kv_cache=null", "recipe.exclude_layers=[*0.self_attn]"]
    result = quantized(model_type, *ONNX, *words)
    assert result.fidelity.kl == pytest.approx(quantized(model_type, *words).fidelity.kl, rel=0.4)
    assert (result.engine, result.serve_command) == ("onnxruntime", None)
    assert format_of(result).plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.15)
    session = onnxruntime.InferenceSession(result.model_path)
    whole, start = (session.run(None, {"input_ids": numpy.array(ids)})[0] for ids in ([SAMPLE] * 3, [SAMPLE[:5]]))
    assert numpy.abs(whole[2, :5] - start[0]).mean() < 0.05 * numpy.abs(start).mean()


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("llama", ["recipe=mxfp4", *ONNX], "mxfp4 cannot be written as ONNX"),
        ("mixtral", ["recipe=fp8", *ONNX], "traced"),
        ("gemma2", ["recipe=fp8", *ONNX], "traced"),
        ("llama", ["recipe=fp8", ONNX[0]], "no KV cache"),
        ("llama", ["recipe=fp8", "recipe.export.custom_mode=awq"], "recipe=int4_awq"),
        ("llama", ["recipe=fp8", "recipe.custom_mode=fp8"], "legacy"),
        ("llama", ["recipe=fp8", "recipe.scheme=nf4", "allow_emulated=true"], "Set 'recipe.kv_cache=null'"),
        ("llama", ["recipe=auto", "engine=llamacpp", "recipe.evaluation.tasks=[gsm8k]"], "does not work with GGUF"),
        ("mixtral", ["recipe=nf4"], "exclude *experts*"),
        ("llama", ["recipe=nf4", "engine=vllm"], "Use engine=transformers"),
        ("llama", ["recipe=nf4", "recipe.layers={*mlp:fp8}"], "fp8 cannot be written as bitsandbytes"),
        ("llama", ["recipe=nf4", "recipe.layers={lm_head:nf4}"], "the head and the routers stay"),
        ("llama", ["recipe=fp8", "recipe.layers={*mlp:nf4}"], "nf4 cannot be written as a Quark"),
        ("llama", ["recipe.scheme=q4_k_m"], "Set recipe.export.format=gguf"),
        ("llama", ["recipe=fp8", "recipe.export.format=gguf"], "such as Q4_K_M"),
        ("llama", ["recipe=gguf_q8_0", "engine=vllm"], "Use engine=llamacpp"),
        ("llama", ["recipe=gguf_q8_0", "recipe.algorithm=gptq"], "does not work with GGUF"),
        ("llama", ["recipe=gguf_q8_0", "recipe.evaluation.tasks=[gsm8k]"], "does not work with GGUF"),
        ("llama", ["recipe=gguf_q8_0", "recipe.kv_cache=fp8"], "take no scales"),
        ("llama", ["recipe=gguf_q8_0", "recipe.scheme=F16", "recipe.layers={*mlp:Q8_0}"], "every layer"),
        ("mixtral", ["recipe=gguf_q8_0", "recipe.exclude_layers=[*experts.0]"], "in one tensor"),
        ("mixtral", ["recipe=gguf_q8_0", "recipe.layers={*.gate:Q4_0}"], "quantized router"),
        ("llama", ["recipe=gguf_q8_0", "llamacpp_dir=."], "hyperquant setup llamacpp"),
    ],
)
def test_what_a_format_cannot_do_is_refused_before_anything_runs(model_type, words, reason, cli, model):
    done = cli("gpu=mi355x", f"model={model(model_type)}", *words)
    assert (done.code, reason in done.err) == (2, True), done.err
    assert not Path("outputs").exists()


def test_rows_that_do_not_divide_by_256_take_wider_gguf_types(model):
    layout = plan_of(model(), "recipe=gguf_q4_k_m", "recipe.scheme=Q4_K_S").gguf
    assert {layer.leaf: kind for layer, kind in layout.types.items() if layer.leaf[0] in "dul"} == {
        "down_proj": "Q4_K",
        "up_proj": "Q5_0",
        "lm_head": "Q8_0",
    }


def test_patterns_become_gguf_tensors(model):
    words = ["recipe.layers={*0.block_sparse_moe:q6_k,lm_head:Q4_0}", "recipe.exclude_layers=[*1.*.v_proj,*embed*]"]
    assert plan_of(model("mixtral"), "recipe=gguf_q4_k_m", *words).gguf.overrides == {
        **{f"blk.0.ffn_{name}_exps.weight": "Q8_0" for name in ("gate", "up", "down")},
        "blk.1.attn_v.weight": "BF16",
        "token_embd.weight": "BF16",
        "output.weight": "Q4_0",
    }


def write_gguf(path, kind="F16", change=lambda tensors: None, context=64):
    randomness = numpy.random.default_rng(0)
    shapes = {"token_embd": (64, 32), "blk.0.attn_k": (32, 32), "blk.0.ffn_up_exps": (2, 8, 32), "output_norm": (32,)}
    tensors = {f"{name}.weight": randomness.normal(size=shape).astype(numpy.float32) for name, shape in shapes.items()}
    change(tensors)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(context)
    for name, values in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    return Path(path)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({}, None),
        ({"change": lambda tensors: tensors.pop("blk.0.attn_k.weight")}, "blk.0.attn_k.weight"),
        ({"change": lambda tensors: tensors["blk.0.ffn_up_exps.weight"][1].fill(0)}, "blk.0.ffn_up_exps.weight"),
        ({"change": lambda tensors: tensors["output_norm.weight"].fill(1)}, "output_norm.weight"),
        ({"context": 32}, "llama.context_length"),
        ({"kind": "Q4_0"}, "token_embd.weight"),
    ],
)
def test_a_fault_in_a_gguf_file_is_named(options, fault):
    export = write_gguf("export.gguf", **{"kind": "Q8_0"} | options)
    found = check_tensors(export, write_gguf("source.gguf"), {"token_embd.weight": "Q8_0"})
    assert [problem.where for problem in found.faults] == [fault] * bool(fault)


def test_a_16_bit_gguf_file_is_a_source(cli):
    write_gguf("Source.GGUF", "BF16")
    planned = json.loads(cli("plan", "recipe=gguf_q8_0", "gpu=t4", "model=Source.GGUF", "--json").out)
    assert {"pattern": "model.layers.*.mlp.experts.*.up_proj", "scheme": "Q8_0", "count": 2} in planned["layers"]
    assert json.loads(cli("plan", "gpu=t4", "model=Source.GGUF", "--json").out)["recommended"] == "Q8_0"
    assert "only be made into another" in cli("recipe=ptpc_int8", "gpu=t4", "model=Source.GGUF").err
    assert "already quantized" in cli("recipe=gguf_q8_0", "gpu=t4", f"model={write_gguf('q.gguf', 'Q8_0')}").err
    assert "cannot be read as GGUF" in cli("recipe=gguf_q8_0", "gpu=t4", "model=absent.gguf").err


def test_verify_says_that_a_gguf_run_is_not_for_it(cli):
    Path("run/model").mkdir(parents=True)
    write_gguf("run/model/m.gguf")
    done = cli("verify", "run")
    assert (done.code, "not a Quark checkpoint" in done.err) == (2, True)
