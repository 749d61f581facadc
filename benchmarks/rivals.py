"""One job, done as each rival's own documentation does it. speed.py runs this, in the rival's own venv."""

import argparse
import json

import torch
from accuracy_rivals import load_with_split_experts
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = ["lm_head", "re:.*router.*", "re:.*mlp.gate$"]


def quark(model, tokenizer, texts, job):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    kind = model.config.model_type
    if kind not in LLMTemplate.list_available():
        LLMTemplate.register_template(LLMTemplate(kind, ["*k_proj", "*v_proj"], "*q_proj", None, ["lm_head"]))
    preprocess_for_quantization(model)
    config = LLMTemplate.get(kind).get_config(
        job.scheme, algorithm="gptq" if job.gptq else None, kv_cache_scheme="fp8" if job.scheme == "fp8" else None
    )
    loader = None
    if texts:
        # As Quark's calibration loader does: padded to the longest, one sample to a batch.
        ids = tokenizer(texts, truncation=True, max_length=job.seq_len, padding=True, return_tensors="pt").input_ids
        loader = torch.utils.data.DataLoader(ids, batch_size=1)
    quantizer = ModelQuantizer(config)
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, loader)), job.output)


def llm_compressor(model, tokenizer, texts, job):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    if job.gptq:
        weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
        recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=IGNORED)
    elif job.scheme == "fp8":
        cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
        recipe = QuantizationModifier(targets="Linear", scheme="FP8", ignore=IGNORED, kv_cache_scheme=cache)
    else:
        recipe = QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=IGNORED)
    data = {}
    if texts:
        rows = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=job.seq_len)))
        data = {"dataset": rows, "max_seq_length": job.seq_len, "num_calibration_samples": len(texts)}
    oneshot(model=model, recipe=recipe, **data)
    model.save_pretrained(job.output, save_compressed=True)


def model_free_ptq(job):
    """llm-compressor's flow from file to file, which loads no model. In mxfp4, it takes only the experts."""
    import llmcompressor

    scheme, ignored = "FP8_DYNAMIC", [*IGNORED, "model.embed_tokens"]
    if job.scheme == "mxfp4":
        scheme, ignored = "MXFP4", [*ignored, "re:.*self_attn.*"]
    llmcompressor.model_free_ptq(job.model, job.output, scheme=scheme, ignore=ignored)


@torch.no_grad()
def floor(model, tokenizer, texts, job):
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=job.seq_len, return_tensors="pt").input_ids
        model(ids, use_cache=False, logits_to_keep=1)


def floor_in_fp32(model, *rest):
    """The true floor on a CPU with no BF16 instructions."""
    floor(model.float(), *rest)


def load(job):
    if job.rival != "llm_compressor":
        return AutoModelForCausalLM.from_pretrained(job.model)
    return load_with_split_experts(job.model)


if __name__ == "__main__":
    rivals = {rival.__name__: rival for rival in (quark, llm_compressor, floor, floor_in_fp32)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=[*rivals, "model_free_ptq"])
    for name in ("model", "scheme", "output"):
        parser.add_argument(name)
    parser.add_argument("--texts", type=argparse.FileType(), help="a .jsonl file of the documents")
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--gptq", action="store_true")
    job = parser.parse_args()
    if job.rival == "model_free_ptq":
        model_free_ptq(job)
    else:
        texts = [json.loads(line)["text"] for line in job.texts or ()]
        rivals[job.rival](load(job), AutoTokenizer.from_pretrained(job.model), texts, job)
