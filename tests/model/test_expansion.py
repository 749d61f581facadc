"""What a quantized source's headers and config expand to, and what is refused from them alone."""

import copy

import pytest
from quantized_sources import STORAGES

from hyperquant.core.errors import RequestError
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.expansion import expanded

UP = "model.layers.0.mlp.up_proj"
EXPERT = "layers.0.ffn.experts.0.w1"
STACK = "model.layers.0.mlp.experts.down_proj"
PLAIN = {"model.embed_tokens.weight": ("BF16", 64, 256), "model.layers.0.router.scale": ("F32", 256)}
_INT4 = {
    f"{UP}.weight_packed": ("I32", 192, 32),
    f"{UP}.weight_scale": ("BF16", 192, 8),
    f"{UP}.weight_shape": ("I64", 2),
}
HEADERS = {
    "block_fp8": {f"{UP}.weight": ("F8_E4M3", 192, 256), f"{UP}.weight_scale_inv": ("F32", 2, 2)},
    "per_tensor_fp8": {f"{UP}.weight": ("F8_E4M3", 192, 256), f"{UP}.weight_scale_inv": ("BF16",)},
    "deepseek_v4": {f"{EXPERT}.weight": ("I8", 192, 128), f"{EXPERT}.scale": ("F8_E8M0", 192, 8)},
    "gpt_oss": {f"{STACK}_blocks": ("U8", 4, 192, 8, 16), f"{STACK}_scales": ("U8", 4, 192, 8)},
    "compressed_channel_fp8": {f"{UP}.weight": ("F8_E4M3", 192, 256), f"{UP}.weight_scale": ("BF16", 192, 1)},
    "int4": _INT4,
    "int4_reordered": _INT4 | {f"{UP}.weight_zero_point": ("I32", 24, 8), f"{UP}.weight_g_idx": ("I32", 256)},
}
NEEDED = [(storage, name) for storage in HEADERS for name in list(HEADERS[storage])[1:] if "shape" not in name]


def source(storage, changes=None, **config):
    """`changes` gives a tensor another header, or with None removes it."""
    tensors = {}
    for name, header in (PLAIN | HEADERS[storage] | (changes or {})).items():
        if header:
            tensors[name] = Tensor(header[0], header[1:], f"{len(tensors)}.safetensors")
    declared = {"quantization_config": STORAGES[storage].declaration, **STORAGES[storage].settings}
    return Checkpoint("the/model", {"model_type": "llama", **declared, **config}, tensors, ())


def refusal(checkpoint):
    with pytest.raises(RequestError) as raised:
        expanded(checkpoint)
    (problem,) = raised.value.problems
    assert problem.fix
    return problem


@pytest.mark.parametrize("storage", HEADERS)
def test_the_expansion_has_plain_headers_and_a_plain_config_but_the_stored_files_and_size(storage):
    stored = source(storage)
    expansion = expanded(stored)
    weight = {"deepseek_v4": (f"{EXPERT}.weight", "BF16", 192, 256), "gpt_oss": (STACK, "BF16", 4, 256, 192)}
    name, *header = weight.get(storage, (f"{UP}.weight", "BF16", 192, 256))
    found = {name: (tensor.dtype, *tensor.shape) for name, tensor in expansion.tensors.items()}
    assert found == PLAIN | {name: tuple(header)}
    assert expansion.config == {"model_type": "llama"}
    assert expansion.weight_files == stored.weight_files
    assert expansion.stored_bytes == stored.tensor_bytes < expansion.tensor_bytes


def test_a_declaration_in_the_language_models_config():
    text_config = {"hidden_size": 256, "quantization_config": STORAGES["int4"].declaration}
    expansion = expanded(source("int4", quantization_config=None, text_config=text_config))
    assert expansion.config == {"model_type": "llama", "text_config": {"hidden_size": 256}}
    assert expansion.storage.title == "packed INT4"


def test_the_scales_of_activations_and_of_the_kv_cache_are_left_behind():
    attention = "model.layers.0.self_attn"
    names = [f"{UP}.input_scale", f"{UP}.input_zero_point", f"{UP}.activation_scale", f"{attention}.kv_scale"]
    names += [f"{attention}.k_scale", f"{attention}.v_scale", f"{attention}.k_proj.output_scale"]
    with_scales = source("compressed_channel_fp8", dict.fromkeys(names, ("F32", 1)))
    assert expanded(with_scales).tensors.keys() == {*PLAIN, f"{UP}.weight"}


@pytest.mark.parametrize(("storage", "name"), NEEDED)
def test_a_missing_scale_is_named(storage, name):
    problem = refusal(source(storage, {name: None}))
    assert problem.where == name
    assert "missing" in problem.message


@pytest.mark.parametrize("header", [("", 3, 5), ("", 192 * 256), ("", 0), ("I64",)])
@pytest.mark.parametrize(("storage", "name"), NEEDED)
def test_a_misshapen_scale_is_named_with_what_it_should_be(storage, name, header):
    dtype, *shape = HEADERS[storage][name]
    wrong = (header[0] or dtype, *(header[1:] or shape))
    problem = refusal(source(storage, {name: wrong}))
    assert problem.where == name
    assert f"It is {wrong[0]} {list(wrong[1:])}" in problem.message
    assert problem.message.endswith(f"{shape or [1, 1]}.")


def test_scales_that_lie_the_wrong_way_round():
    assert refusal(source("int4", {f"{UP}.weight_scale": ("BF16", 8, 192)})).where == f"{UP}.weight_scale"


@pytest.mark.parametrize("storage", ["block_fp8", "deepseek_v4", "compressed_channel_fp8"])
def test_a_weight_that_was_cast_to_bf16_beside_its_scale(storage):
    weight, scale = HEADERS[storage]
    problem = refusal(source(storage, {weight: ("BF16", 192, 256)}))
    assert problem.where == scale
    assert "missing or not quantized" in problem.message


@pytest.mark.parametrize("storage", HEADERS)
def test_a_scale_whose_weight_is_lost(storage):
    codes, scale, *_ = HEADERS[storage]
    assert scale in refusal(source(storage, {codes: None})).where


@pytest.mark.parametrize(
    ("storage", "name", "header", "words"),
    [
        ("block_fp8", "model.layers.1.mlp.up_proj.weight", ("F8_E5M2", 8, 8), "It is F8_E5M2"),
        ("block_fp8", "model.layers.1.mlp.up_proj.weight", ("I8", 8, 8), "It is I8"),
        ("int4", "model.layers.1.mlp.up_proj.weight", ("F8_E4M3", 8, 8), "It is F8_E4M3"),
        ("int4", f"{UP}.weight", ("BF16", 192, 256), "stored twice"),
        ("gpt_oss", f"{STACK}_blocks", ("U8", 4, 192, 128), "MXFP4 is stored as"),
    ],
)
def test_a_weight_that_is_not_stored_as_declared(storage, name, header, words):
    problem = refusal(source(storage, {name: header}))
    assert problem.where == name
    assert words in problem.message


def test_many_missing_scales_are_one_problem():
    weights = {f"model.layers.{number}.mlp.down_proj.weight": ("F8_E4M3", 8, 8) for number in range(50)}
    assert refusal(source("block_fp8", weights)).where.endswith("weight_scale_inv and 47 more")


def compressed(weights=None, **changes):
    declaration = copy.deepcopy(STORAGES["int4"].declaration)
    declaration["config_groups"]["group_0"]["weights"].update(weights or {})
    return declaration | changes


FP8 = STORAGES["block_fp8"].declaration
UNREADABLE = [
    ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "with AWQ's gemv,"),
    ({"quant_method": "GPTQ", "bits": 3, "group_size": 128}, "with GPTQ in 3 bits"),
    ({"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"}, "with GPTQ's marlin,"),
    ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "with AutoRound's mx_fp"),
    ({"quant_method": "bitsandbytes"}, "with bitsandbytes,"),
    ({"quant_algo": "W4A8_AWQ"}, "Model-Optimizer's W4A8_AWQ"),
    ({"quant_method": "something-new"}, "with something-new,"),
    ({"group_size": 64, "bits": 4}, "does not name"),
    ("fp8", "does not name"),
    (FP8 | {"expert_dtype": "int4"}, "experts in int4"),
    (FP8 | {"moe_quant_algo": "INT4"}, "experts in INT4"),
    (FP8 | {"weight_block_size": 128}, "not two sizes"),
    (FP8 | {"weight_block_size": [128, 0]}, "not two sizes"),
    (compressed({"num_bits": 8}), "INT8 (pack-quantized)"),
    (compressed({"type": "float", "group_size": 64}), "FP4 with the strategy group and group_size 64"),
    (compressed(format="marlin-24"), "marlin-24"),
    (compressed({"type": "float", "num_bits": 8, "symmetric": False}), "FP8 with zero points"),
    (compressed({"group_size": None}), "group_size None"),
    (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transforms"),
    (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    (compressed(config_groups=["group_0"]), "not laid out"),
]


@pytest.mark.parametrize(("declaration", "words"), UNREADABLE)
def test_storage_that_has_no_reader_is_refused_by_name(declaration, words):
    assert words in refusal(source("int4", quantization_config=declaration)).message


@pytest.mark.parametrize(
    "damage",
    [{"export": "x"}, {"global_quant_config": "abc"}, {"global_quant_config": {"weight": {"is_scale_quant": True}}}],
)
def test_a_damaged_config_of_quarks_is_named(damage):
    declaration = {"quant_method": "quark"} | damage
    assert "not laid out as Quark" in refusal(source("compressed_channel_fp8", quantization_config=declaration)).message


@pytest.mark.parametrize(("symmetric", "scheme"), [(True, "int8"), (False, None)])
def test_a_layer_of_quarks_with_a_zero_point_for_its_inputs_cannot_be_kept(symmetric, scheme):
    stage = {"dtype": "int8", "qscheme": "per_tensor", "is_dynamic": False}
    layer = {"weight": stage, "input_tensors": stage | {"symmetric": symmetric}}
    tensors = {f"{UP}.weight": ("I8", 192, 256), f"{UP}.weight_scale": ("F32",), f"{UP}.input_scale": ("F32",)}
    declaration = {"quant_method": "quark", "global_quant_config": layer}
    [weight] = expanded(
        source("compressed_channel_fp8", tensors, quantization_config=declaration)
    ).encoded_weights.values()
    assert weight.scheme == scheme


def test_model_optimizers_config_for_a_kv_cache_alone_leaves_the_weights_as_they_are():
    plain = {f"{UP}.weight": ("BF16", 192, 256), f"{UP}.weight_scale": None}
    declaration = {"quant_method": "modelopt", "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert expanded(source("compressed_channel_fp8", plain, quantization_config=declaration)).encoded_weights == {}
