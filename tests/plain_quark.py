"""Quark as its own documentation uses it, for comparison."""

import torch
import transformers

from hyperquant.quantize.quark_adapter import specs


def export_with_quark(source, folder, scheme, samples, **options):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    if scheme not in LLMTemplate.get_supported_schemes():
        LLMTemplate.register_scheme(scheme, specs.layer_config(scheme))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    preprocess_for_quantization(model)
    config = LLMTemplate.get(model.config.model_type).get_config(scheme, **options)
    quantizer = ModelQuantizer(config)
    model = quantizer.freeze(quantizer.quantize_model(model, [torch.tensor([sample]) for sample in samples]))
    export_safetensors(model, folder)
    return folder


def reload_with_quark(folder):
    from quark.torch import import_model_from_safetensors

    return import_model_from_safetensors(None, str(folder), device="cpu", attn_implementation="sdpa")
