"""GGUF files as exports and as sources. Nothing here needs llama.cpp."""

import json
from pathlib import Path

import gguf
import numpy
import pytest

from hyperquant.formats.gguf.exporter import check_tensors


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


def test_an_axis_of_length_one_may_be_dropped():
    def as_one_group(tensors):
        tensors["output_norm.weight"] = tensors["output_norm.weight"][None]

    source = write_gguf("source.gguf", "F32", as_one_group)
    assert check_tensors(write_gguf("export.gguf", "Q8_0"), source, {}).faults == ()


@pytest.mark.slow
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
