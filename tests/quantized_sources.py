"""Quantized sources as they are released, each with the expansion that another library computes from it."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from helpers import config_of, tensors_in
from safetensors.torch import save_file

_LAYERS = (
    r"(layers|mtp)\.\d+\..*(proj|proj_with_mqa|\.w[123k]|\.w(q_[ab]|kv|o_[ab]))\.weight$|experts\.(gate_up|down)_proj$"
)
_NOT_IN_THE_LANGUAGE_MODEL = r"vision|visual|eh_proj|weights_proj|compressor"


@dataclass(frozen=True)
class Storage:
    title: str
    declaration: dict
    store: Callable
    """Takes a weight's name and values. Returns the tensors that are stored for it, and what they stand for."""
    layers: str = _LAYERS
    settings: dict = field(default_factory=dict)
    own_file: str | None = None
    """The file that holds the declaration, if config.json does not."""


def _need_compressed_tensors():
    pytest.importorskip("compressed_tensors", reason="It needs a newer torch than the lowest that hyperquant allows.")


def _largest_in_blocks(weight, block):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -columns % block[1], 0, -rows % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))


def _divided(weight, scale, block):
    spread = scale.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weight.float() / spread[: weight.shape[0], : weight.shape[1]]


def _block_fp8(name, weight, block=(128, 128), scale_dtype=torch.float32, scale_name="{}_scale_inv"):
    _need_compressed_tensors()
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    if weight.dim() == 3:
        each = [_block_fp8(name, matrix, block) for matrix in weight]
        stored = {key: torch.stack([tensors[key] for tensors, _ in each]) for key in each[0][0]}
        return stored, torch.stack([values for _, values in each])
    # Unequal scales show a block that is read with its neighbour's.
    scale = _largest_in_blocks(weight, block) / 448
    scale *= 1 + 3 * torch.rand(scale.shape)
    if scale_dtype == torch.float8_e8m0fnu:
        scale = scale.log2().ceil().exp2()
    scale = scale.to(scale_dtype)
    codes = _divided(weight, scale, block).clamp(-448, 448).to(torch.float8_e4m3fn)
    reference = FP8BlockDequantizer(targets=["layer"], weight_block_size=block, dtype=weight.dtype)
    values = reference.process({"layer.weight": codes, "layer.weight_scale_inv": scale})["layer.weight"]
    return {name: codes, scale_name.format(name).replace(".weight.scale", ".scale"): scale}, values


def _by_transformers(codes, scale):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scale})["weight"]


def _per_tensor_fp8(name, weight):
    scale = weight.abs().max() / 440
    codes = (weight.float() / scale.float()).to(torch.float8_e4m3fn)
    module = name.removesuffix(".weight")
    stored = {name: codes, f"{name}_scale_inv": scale, f"{module}.activation_scale": torch.tensor(0.03).bfloat16()}
    return stored, _by_transformers(codes, scale)


def _random_fp4(*shape):
    """Pairs of every code, and exponents that give weights of the usual size."""
    pairs = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return pairs, torch.randint(119, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def _deepseek_v4(name, weight):
    if ".experts." not in name:
        return _block_fp8(name, weight, scale_dtype=torch.float8_e8m0fnu, scale_name="{}.scale")
    pairs, exponents = _random_fp4(*weight.shape)
    codes, scale = pairs.view(torch.int8), exponents.view(torch.float8_e8m0fnu)
    return {name: codes, name.removesuffix("weight") + "scale": scale}, _by_transformers(codes, scale)


def _gpt_oss(name, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    pairs, scales = _random_fp4(*weight.mT.shape)
    blocks = pairs.unflatten(-1, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def _compress(name, weight, stored_format, arguments):
    _need_compressed_tensors()
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    rows, columns = weight.shape
    blocks = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.get("group_size")),
        "block": arguments.get("block_structure"),
    }
    largest = _largest_in_blocks(weight, blocks[arguments["strategy"]])
    scale = (largest / {8: 440, 4: 7}[arguments["num_bits"]]).to(weight.dtype)
    if arguments["strategy"] == "tensor":
        scale = scale.reshape(1)
    state = {"weight": weight, "weight_scale": scale}
    if not arguments["symmetric"]:
        state["weight_zero_point"] = torch.randint(-2, 3, scale.shape, dtype=torch.int8)
    if arguments.get("actorder") == "group":
        state["weight_g_idx"] = (torch.randperm(columns) // arguments["group_size"]).int()
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    compressor = BaseCompressor.get_value_from_registry(stored_format)
    stored = compressor.compress(state, scheme)
    values = compressor.decompress(stored, scheme)["weight"]
    return {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}, values


def _compressed(title, **arguments):
    stored_format = "float-quantized"
    arguments = {"type": "float", "num_bits": 8, "symmetric": True} | arguments
    if title == "packed INT4":
        stored_format = "pack-quantized"
        arguments |= {"type": "int", "num_bits": 4}
    declaration = {
        "quant_method": "compressed-tensors",
        "format": stored_format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments, "input_activations": None}},
        "ignore": ["lm_head"],
    }
    return Storage(title, declaration, partial(_compress, stored_format=stored_format, arguments=arguments))


def _small_floats(name, weight, preset):
    """The stored tensors, with scales as llm-compressor finds them, and their values by compressed-tensors."""
    _need_compressed_tensors()
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    state = {"weight": weight}
    if preset == "NVFP4":
        # Fused layers must share it.
        state["weight_global_scale"] = generate_gparam(torch.tensor(-0.47), torch.tensor(0.47))
        state["input_global_scale"] = torch.tensor([313.7])
    low, high = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(_SMALL_FORMATS[preset])
    stored = compressor.compress(state, scheme)
    values = compressor.decompress(stored, scheme)["weight"]
    return {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}, values


_SMALL_FORMATS = {"NVFP4": "nvfp4-pack-quantized", "MXFP4A16": "mxfp4-pack-quantized", "MXFP8": "mxfp8-quantized"}


def _compressed_small_floats(title, preset, **arguments):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | arguments}
    declaration = {"quant_method": "compressed-tensors", "format": _SMALL_FORMATS[preset]}
    return Storage(title, declaration | {"config_groups": {"group_0": group}}, partial(_small_floats, preset=preset))


def _minimax_mxfp8(name, weight):
    stored, values = _small_floats(name, weight, "MXFP8")
    return {name: stored[name], f"{name}_scale_inv": stored[f"{name}_scale"]}, values


def _modelopt_fp8(name, weight):
    scale = weight.abs().max().float() / 448
    codes = (weight.float() / scale).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale": scale, name.removesuffix("weight") + "input_scale": torch.tensor(0.03)}
    return stored, _by_transformers(codes, scale).to(weight.dtype)


def _modelopt_nvfp4(name, weight):
    """Its codes and first scales are those of compressed-tensors. A power of two has an exact reciprocal."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    stored, _ = _small_floats(name, weight, "NVFP4")
    codes, scales = stored[f"{name}_packed"], stored[f"{name}_scale"]
    values = unpack_fp4_from_uint8(codes, *weight.shape).float() * scales.float().repeat_interleave(16, 1) / 4096
    stored = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(1 / 4096)}
    return stored | {name.removesuffix("weight") + "input_scale": torch.tensor(0.003)}, values.to(weight.dtype)


def _modelopt(title, algorithm, store):
    declaration = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    return Storage(title, declaration, store, own_file="hf_quant_config.json")


def _in_words(codes, order=range(8)):
    return sum(codes[..., position::8] << 4 * place for place, position in enumerate(order)).int()


def _gptq(name, weight, is_awq=False, offset=0, is_reordered=False):
    """AutoGPTQ's and AutoAWQ's layouts, in which a matrix has a row for each input."""
    rows, columns = weight.shape
    group = torch.randperm(columns) // 32 if is_reordered else torch.arange(columns) // 32
    scales = (weight.float().abs().amax() * (1 + torch.rand(columns // 32, rows)) / 12).half()
    zeros = torch.randint(6, 11, scales.shape)
    codes = ((weight.T.float() / scales[group]).round().long() + zeros[group]).clamp(0, 15)
    order = (0, 2, 4, 6, 1, 3, 5, 7) if is_awq else range(8)
    stored = {"qweight": _in_words(codes, order), "qzeros": _in_words(zeros - offset, order), "scales": scales}
    if not is_awq:
        stored |= {"qweight": _in_words(codes.T).T, "g_idx": group.int()}
    expansion = ((codes - zeros[group]) * scales[group].float()).T.to(weight.dtype)
    return {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}, expansion


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STORAGES = {
    "block_fp8": Storage("block FP8", _FP8, _block_fp8),
    "block_fp8_of_other_sizes": Storage(
        "block FP8",
        _FP8 | {"weight_block_size": [32, 96]},
        partial(_block_fp8, block=(32, 96), scale_dtype=torch.bfloat16, scale_name="{}_scale"),
    ),
    "per_tensor_fp8": Storage(
        "per-tensor FP8", _FP8 | {"activation_scheme": "static", "weight_block_size": None}, _per_tensor_fp8
    ),
    "deepseek_v4": Storage(
        "block FP8 and FP4", _FP8 | {"scale_fmt": "ue8m0"}, _deepseek_v4, settings={"expert_dtype": "fp4"}
    ),
    "gpt_oss": Storage("MXFP4", {"quant_method": "mxfp4"}, _gpt_oss, r"experts\.(gate_up|down)_proj$"),
    "compressed_tensor_fp8": _compressed("per-tensor FP8", strategy="tensor"),
    "compressed_channel_fp8": _compressed("per-channel FP8", strategy="channel"),
    "compressed_group_fp8": _compressed("group FP8", strategy="group", group_size=32),
    "compressed_block_fp8": _compressed("block FP8", strategy="block", block_structure=[32, 64]),
    "int4": _compressed("packed INT4", strategy="group", group_size=32),
    "int4_by_channel": _compressed("packed INT4", strategy="channel"),
    "int4_asymmetric": _compressed("packed INT4", strategy="group", group_size=64, symmetric=False),
    "int4_reordered": _compressed("packed INT4", strategy="group", group_size=32, symmetric=False, actorder="group"),
    "compressed_mxfp4": _compressed_small_floats("MXFP4", "MXFP4A16", num_bits=4, strategy="group", group_size=32),
    "compressed_mxfp8": _compressed_small_floats("MXFP8", "MXFP8", num_bits=8, strategy="group", group_size=32),
    "compressed_nvfp4": _compressed_small_floats("NVFP4", "NVFP4", num_bits=4, strategy="tensor_group", group_size=16),
    "gptq": Storage("GPTQ's INT4", _GPTQ | {"desc_act": True}, partial(_gptq, offset=1, is_reordered=True)),
    "gptq_v2": Storage("GPTQ's INT4", _GPTQ | {"checkpoint_format": "gptq_v2"}, _gptq),
    "awq": Storage("AWQ's INT4", _GPTQ | {"quant_method": "awq", "version": "GEMM"}, partial(_gptq, is_awq=True)),
    "mxfp8": Storage("MXFP8", {"quant_method": "mxfp8"}, _minimax_mxfp8),
    "modelopt_fp8": _modelopt("per-tensor FP8", "FP8", _modelopt_fp8),
    "modelopt_nvfp4": _modelopt("NVFP4", "NVFP4", _modelopt_nvfp4),
}


def quantize_tensors(tensors, storage, but_not=_NOT_IN_THE_LANGUAGE_MODEL):
    """Returns the tensors of a release in this storage, and those of its expansion."""
    torch.manual_seed(0)
    stored, expansion = {}, {}
    for name, tensor in tensors.items():
        if re.search(STORAGES[storage].layers, name) and not re.search(but_not, name):
            parts, expansion[name] = STORAGES[storage].store(name, tensor)
            stored.update(parts)
        else:
            stored[name] = expansion[name] = tensor
    return stored, expansion


def save_tensors(folder, tensors, config):
    """Saves two shards in such a way that many a scale lies apart from its weight, as some do in releases."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shards = {}
    for number, name in enumerate(sorted(tensors)):
        shards[name] = f"model-0000{1 + number % 2}-of-00002.safetensors"
    for shard in set(shards.values()):
        held = {name: tensors[name].contiguous().clone() for name in tensors if shards[name] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def save_release(original, folder, storage, in_text_config=False, plain="^$"):
    """Quantizes the model in `original`, and returns the folders of that release and of its expansion.

    The tensors whose names match `plain` stay as they are.
    """
    stored, expansion = quantize_tensors(tensors_in(original), storage, f"{_NOT_IN_THE_LANGUAGE_MODEL}|{plain}")
    config = config_of(original)
    keys = {"quantization_config": STORAGES[storage].declaration, **STORAGES[storage].settings}
    if in_text_config:
        declaring = config | {"text_config": keys | config["text_config"]}
    else:
        declaring = keys | config
    for name in ("release", "expansion"):
        shutil.copytree(original, folder / name, ignore=shutil.ignore_patterns("model*.safetensors*"))
    if STORAGES[storage].own_file:
        (folder / "release" / STORAGES[storage].own_file).write_text(json.dumps(STORAGES[storage].declaration))
        declaring = config
    return save_tensors(folder / "release", stored, declaring), save_tensors(folder / "expansion", expansion, config)


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())
