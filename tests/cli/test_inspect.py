"""`hyperquant inspect`."""

import json
import shutil
from pathlib import Path

import gguf
import numpy
import pytest

from hyperquant.model.folder import read_folder


@pytest.mark.parametrize("scheme", ["fp8", "int4_wo_32", "mxfp4", "mxfp6_e2m3", "nvfp4"])
@pytest.mark.long
def test_inspect_counts_the_parameters_behind_packed_weights(scheme, quantized, model, cli):
    result = quantized("granitemoe", f"recipe.scheme={scheme}")
    found = json.loads(cli("inspect", result.model_path, "--json").out)
    assert found["parameters"] == read_folder(model("granitemoe")).parameters
    assert (found["layers"], found["context"], found["embedding_size"], found["vocabulary_size"]) == (2, 512, 128, 384)
    assert found["size_bytes"] == result.size.export_bytes
    assert found["quantization"] == f"Quark: {scheme} in 32 layers, an FP8 KV cache"
    assert "model.layers.*.block_sparse_moe.experts.*.up_proj.weight" in cli("inspect", result.run_folder).out


@pytest.mark.parametrize(
    "damage",
    [
        {"algo_config": [{"r1": True}]},
        {"algo_config": ["awq"]},
        {"export": "x"},
        {"global_quant_config": "x"},
        {"layer_quant_config": 3},
    ],
)
def test_inspect_names_the_method_of_a_damaged_config(damage, quantized, cli):
    export = shutil.copytree(quantized("llama").model_path, "export")
    config = json.loads(Path("export/config.json").read_text())
    config["quantization_config"] |= damage
    Path("export/config.json").write_text(json.dumps(config))
    assert "quark" in json.loads(cli("inspect", export, "--json").out)["quantization"].lower()


def test_inspect_reads_gguf(cli):
    writer = gguf.GGUFWriter("tiny.gguf", "llama")
    writer.add_block_count(2)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_token_list([str(number) for number in range(50)])
    writer.add_name("[bold]x\x1b[2J")
    for block in range(2):
        packed = gguf.quantize(numpy.ones((8, 32), numpy.float32), gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(f"blk.{block}.attn_q.weight", packed, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    found = json.loads(cli("inspect", "tiny.gguf", "--json").out)
    assert (found["architecture"], found["quantization"], found["bits_per_weight"]) == ("llama", "Q8_0", 8.5)
    assert (found["parameters"], found["layers"], found["context"], found["vocabulary_size"]) == (512, 2, 64, 50)
    assert found["tensors"] == [
        {"pattern": "blk.*.attn_q.weight", "dtype": "Q8_0", "shape": [8, 32], "count": 2, "bytes": 544}
    ]
    assert "[bold]x\ufffd[2J" in cli("inspect", "tiny.gguf").out
