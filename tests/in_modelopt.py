"""Has Model-Optimizer export a model in each of its formats, and decode its own export.

    python in_modelopt.py MODEL FOLDER CONFIG…

It runs as a process of its own, since importing Model-Optimizer changes transformers' classes.
"""

import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file


def decoded(name, stored, shape):
    codes, scale = stored[name], stored[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        settings = {"double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, **settings)
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    if scale.dim() == 4:
        return FP8QTensor(shape, torch.float32, codes).dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))


source, destination, *configs = sys.argv[1:]
for config in configs:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    settings = getattr(mtq, config)
    if config == "FP8_DEFAULT_CFG":
        settings = mtq.utils.update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, settings, lambda model: model(torch.arange(3, 120)[None]))
    folder = Path(destination, config)
    export_hf_checkpoint(model, export_dir=folder)

    stored = load_file(folder / "model.safetensors")
    weights = {name: decoded(name, stored, shapes[name]) for name in shapes if f"{name}_scale" in stored}
    save_file({name: weight.contiguous() for name, weight in weights.items()}, f"{folder}.safetensors")
