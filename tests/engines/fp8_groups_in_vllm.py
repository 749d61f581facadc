"""Runs inside vLLM's venv: what vLLM's and compressed-tensors' code makes of exports in fp8_block and mxfp8.

The arguments are a file of activations, a file for the answers, and the exports' folders.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from safetensors.torch import load_file
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, quant_utils

KEYS = {
    (quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym): "fp8_block",
    (quant_utils.kMxfp8Static, quant_utils.kMxfp8Dynamic): "mxfp8",
}


def decode(codes, scales):
    if scales.dtype == torch.uint8:
        return mxfp8_utils.dequant_mxfp8_to_bf16(codes, scales)
    tensors = {"layer.weight": codes, "layer.weight_scale_inv": scales}
    return FP8BlockDequantizer(targets=["layer"]).process(tensors)["layer.weight"]


def read_export(folder):
    """For each layer with scales: the scheme that vLLM picks, or None for another, and its decoded weights."""
    config = QuarkConfig.from_config(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(load_file(file))

    layers = {}
    for name, scales in tensors.items():
        layer, _, suffix = name.rpartition(".")
        if suffix != "weight_scale":
            continue
        block, is_expert, _ = layer.partition(".experts.")
        if is_expert:
            weights, activations, _ = config.get_quant_method_target(f"{block}.experts", RoutedExperts)
        else:
            weights, activations, _ = config.get_quant_method_target(layer, RowParallelLinear)
        layers[layer] = {"scheme": KEYS.get((weights, activations))}
        if layers[layer]["scheme"]:
            layers[layer]["weights"] = decode(tensors[f"{layer}.weight"], scales)
    return layers


def round_activations(tokens):
    settings = SimpleNamespace(group_size=128, use_ue8m0=False, column_major_scales=False)
    codes, scales = QuantFP8._quantize_group_native(settings, tokens)
    return {
        "fp8_block": (codes.float() * scales.repeat_interleave(128, -1)).bfloat16(),
        "mxfp8": mxfp8_utils.dequant_mxfp8_to_bf16(*mxfp8_utils._mxfp8_e4m3_quantize_torch(tokens)),
    }


if __name__ == "__main__":
    tokens, answer, *folders = sys.argv[1:]
    exports = {folder: read_export(Path(folder)) for folder in folders}
    torch.save({"exports": exports, "activations": round_activations(torch.load(tokens))}, answer)
