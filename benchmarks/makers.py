"""Has another tool quantize a model and load its own checkpoint, and prints the KL divergence that it gives there.

Run it in that tool's venv, and then compare the figure with that of `hyperquant evaluate`:

    .venv-llmcompressor/bin/python benchmarks/makers.py llm-compressor W4A16 OUT ROWS.jsonl
    .venv-autoround/bin/python benchmarks/makers.py autoround auto_round OUT ROWS.jsonl
    .venv/bin/python benchmarks/makers.py quark uint4_wo_32 OUT ROWS.jsonl
    hyperquant evaluate OUT --source MODEL recipe.evaluation.text=ROWS.jsonl

The tools round to nearest. Static scales are observed on the rows that are measured, since only the decoding is judged.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

SAMPLES, TOKENS, GROUP = 16, 256, 32


def by_llm_compressor(model, tokenizer, scheme, samples, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    layers = preset_name_to_scheme(scheme, ["Linear"])
    if scheme.startswith("W4A16"):
        layers.weights.group_size = GROUP
    rows = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in samples])
    recipe = QuantizationModifier(config_groups={"all": layers}, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=rows)
    model.save_pretrained(folder, save_compressed=True)
    return AutoModelForCausalLM.from_pretrained(folder)


def by_autoround(model, tokenizer, stored_format, _samples, folder):
    from auto_round import AutoRound

    settings = {"scheme": "W4A16", "group_size": GROUP, "iters": 0, "disable_opt_rtn": True}
    tuner = AutoRound(model, tokenizer, device_map="cpu", **settings)
    tuner.quantize()
    tuner.save_quantized(str(folder), format=stored_format)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=AutoRoundConfig(backend="torch"))


def by_quark(model, _tokenizer, scheme, samples, folder):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(scheme))
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, samples)), folder)
    return import_model_from_safetensors(None, str(folder), device="cpu", attn_implementation="sdpa")


MAKERS = {"llm-compressor": by_llm_compressor, "autoround": by_autoround, "quark": by_quark}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("maker", choices=MAKERS)
    parser.add_argument("scheme", help="a scheme by that tool's name for it, or for AutoRound a format")
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=Path, help="JSON lines with the field text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    lines = arguments.rows.read_text(encoding="utf-8").splitlines()[:SAMPLES]
    samples = [torch.tensor([tokenizer.encode(json.loads(line)["text"])[:TOKENS]]) for line in lines]
    source, to_quantize = (AutoModelForCausalLM.from_pretrained(arguments.model) for _ in range(2))
    loaded = MAKERS[arguments.maker](to_quantize, tokenizer, arguments.scheme, samples, arguments.folder)
    tokenizer.save_pretrained(arguments.folder)

    by_token = []
    with torch.no_grad():
        for ids in samples:
            expected, found = (model(ids).logits[0, :-1].float().log_softmax(-1) for model in (source, loaded))
            by_token.append((expected.exp() * (expected - found)).sum(-1))
    print(f"KL in the maker's loader: {torch.cat(by_token).mean():.4f}")


if __name__ == "__main__":
    main()
