"""Each reader of a quantized source gives the bits that the storage's own library gives."""

import json

import pytest
import torch
from quantized_sources import STORAGES, quantize_tensors, save_tensors

from hyperquant.core.errors import RequestError
from hyperquant.model.expansion import expanded, gptq
from hyperquant.model.folder import read_folder
from hyperquant.runtime.reader import read_tensors

DENSE = "model.layers.0.mlp.up_proj.weight"
EXPERT = "layers.0.ffn.experts.0.w1.weight"
STACK = "model.layers.0.mlp.experts.down_proj"
EMBEDDING = "model.embed_tokens.weight"

# The first of these tests imports compressed-tensors.
pytestmark = pytest.mark.slow


def release(storage, shapes, dtype=torch.bfloat16):
    torch.manual_seed(1)
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in (shapes | {EMBEDDING: (8, 8)}).items()}
    return quantize_tensors(tensors, storage)


def read(folder, stored, storage, **declared):
    config = {"quantization_config": STORAGES[storage].declaration | declared}
    if STORAGES[storage].own_file:
        (folder / STORAGES[storage].own_file).write_text(json.dumps(config.pop("quantization_config")))
    source = expanded(read_folder(save_tensors(folder, stored, config)))
    values = read_tensors(source, source.tensors)
    assert {name: tensor.shape for name, tensor in source.tensors.items()} == {n: v.shape for n, v in values.items()}
    return values


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert (found[name].dtype, found[name].shape) == (wanted[name].dtype, wanted[name].shape)
        assert torch.equal(found[name].view(torch.int16), wanted[name].contiguous().view(torch.int16)), name


@pytest.mark.parametrize("storage", sorted(STORAGES.keys() - {"gpt_oss"}))
def test_every_storage_is_read_as_its_reference_reads_it(storage, tmp_path):
    # The larger matrix is expanded in several pieces, which do not end where blocks do.
    stored, wanted = release(storage, {DENSE: (1600, 384), EXPERT: (64, 128)})
    assert all(tensor.dtype != torch.bfloat16 for name, tensor in stored.items() if name in (DENSE, EXPERT))
    assert_same_bits(read(tmp_path, stored, storage), wanted)


@pytest.mark.parametrize("shape", [(576, 256), (192, 128), (256, 192), (130, 129), (64, 64), (1, 300), (300, 1)])
def test_the_last_blocks_may_be_short(shape, tmp_path):
    stored, wanted = release("block_fp8", {DENSE: shape})
    assert_same_bits(read(tmp_path, stored, "block_fp8"), wanted)


@pytest.mark.parametrize("shape", [(3, 64, 160), (2, 96, 96), (1, 32, 5), (2, 512, 700)])
@pytest.mark.parametrize("storage", ["gpt_oss", "block_fp8"])
def test_a_tensor_of_all_experts(storage, shape, tmp_path):
    stored, wanted = release(storage, {STACK: shape})
    assert_same_bits(read(tmp_path, stored, storage), wanted)


@pytest.mark.parametrize("scale_shape", [(2,), (2, 1, 1)])
def test_each_expert_has_its_own_scale(scale_shape, tmp_path):
    codes = torch.full((2, 4, 8), 3.0).to(torch.float8_e4m3fn)
    stored = {STACK: codes, f"{STACK}_scale_inv": torch.tensor([0.5, 4]).view(scale_shape)}
    stored[f"{STACK}_activation_scale"] = torch.ones(2)
    values = read(tmp_path, stored, "per_tensor_fp8")
    assert values.keys() == {STACK}
    assert [matrix.unique().tolist() for matrix in values[STACK]] == [[1.5], [12]]


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_fp8_code(with_nan, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8)
    if not with_nan:
        codes = codes[codes % 128 != 127]
    codes = codes.view(torch.float8_e4m3fn).view(2, -1)
    found = read(tmp_path, {DENSE: codes, f"{DENSE}_scale_inv": torch.tensor(0.3)}, "per_tensor_fp8")[DENSE]
    torch.testing.assert_close(found, (codes.float() * 0.3).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("storage", ["block_fp8", "compressed_channel_fp8", "int4_asymmetric"])
def test_an_fp16_model_is_expanded_to_fp16(storage, tmp_path):
    stored, wanted = release(storage, {DENSE: (100, 128)}, torch.float16)
    assert_same_bits(read(tmp_path, stored, storage), wanted)


def test_each_weight_is_read_as_its_own_group_says(tmp_path):
    stored, wanted, groups = {}, {}, {}
    for number, storage in enumerate(["compressed_channel_fp8", "compressed_block_fp8", "int4", "int4_asymmetric"]):
        more_stored, more_wanted = release(storage, {DENSE.replace("0", str(number)): (128, 256)})
        stored |= more_stored
        wanted |= more_wanted
        declaration = STORAGES[storage].declaration
        groups[storage] = declaration["config_groups"]["group_0"] | {"format": declaration["format"]}
    assert_same_bits(read(tmp_path, stored, "int4", config_groups=groups, format="mixed-precision"), wanted)


def test_what_early_releases_of_compressed_tensors_also_stored(tmp_path):
    stored, wanted = release("int4", {DENSE: (16, 64)})
    stored[f"{DENSE}_zero_point"] = torch.zeros(16, 2, dtype=torch.int8)
    stored[f"{DENSE}_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    assert_same_bits(read(tmp_path, stored, "int4"), wanted)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_column_in_a_group_that_does_not_exist(group, tmp_path):
    stored, _ = release("int4_reordered", {DENSE: (16, 64)})
    stored[f"{DENSE}_g_idx"][5] = group
    with pytest.raises(RequestError, match="weight_g_idx: It names groups that have no scale"):
        read(tmp_path, stored, "int4_reordered")


@pytest.mark.parametrize("storage", ["gptq", "gptq_v2", "awq"])
def test_a_packing_is_read_alike_whatever_messages_call_it(storage, tmp_path, monkeypatch):
    packing = f"_{storage.upper()}"
    monkeypatch.setattr(gptq, packing, getattr(gptq, packing)._replace(title="GPTQ" if storage == "awq" else "AWQ"))
    stored, wanted = release(storage, {DENSE: (64, 128)})
    assert_same_bits(read(tmp_path, stored, storage), wanted)


@pytest.mark.parametrize(
    ("suffix", "storage"), [(":auto_gptq", "gptq"), (":gptqmodel", "gptq_v2"), ("", "gptq_v2"), (":auto_awq", "awq")]
)
def test_auto_round_is_read_as_the_tool_whose_files_it_writes(suffix, storage, tmp_path):
    stored, wanted = release(storage, {DENSE: (64, 128)})
    found = read(tmp_path, stored, storage, quant_method="auto-round", packing_format=f"auto_round{suffix}")
    assert_same_bits(found, wanted)
