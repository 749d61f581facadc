"""Writes a model of random weights, one block at a time, so that it may be larger than memory.

python benchmarks/seeded.py SHAPE BLOCKS TOKENIZER FOLDER
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# The first two have the widths of Llama 3.1 8B and of Qwen3-30B-A3B.
SHAPES = {
    "dense": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "narrow": {
        "model_type": "llama",
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_attention_heads": 8,
        "vocab_size": 49152,
    },
}


def stored_shapes(model):
    """Yields each tensor's name and shape as a release stores them, with a matrix for each expert."""
    for name, value in model.state_dict().items():
        module, _, leaf = name.rpartition(".")
        if value.dim() < 3:
            yield name, value.shape
            continue
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert in range(len(value)):
            for each in leaves:
                yield f"{module}.{expert}.{each}.weight", (value.shape[1] // len(leaves), value.shape[2])


def write_model(shape, blocks, tokenizer, folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.save_pretrained(folder)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**SHAPES[shape], **ends, num_hidden_layers=blocks, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)

    # Drawing billions of numbers would take longer than the benchmark, so matrices are cut from one pool.
    generator = torch.Generator().manual_seed(0)
    pool = (0.02 * torch.randn(1 << 27, generator=generator)).bfloat16()

    def tensor(size):
        if len(size) == 1:
            return torch.ones(size).bfloat16()
        starts = torch.randint(len(pool) - size[1], size[:1], generator=generator)
        return pool.unfold(0, size[1], 1)[starts]

    files = defaultdict(dict)
    for name, size in stored_shapes(model):
        number = int(name.split(".")[2]) if ".layers." in name else blocks
        files[f"model-{number:05}.safetensors"][name] = size
    for file, sizes in files.items():
        save_file({name: tensor(size) for name, size in sizes.items()}, folder / file, {"format": "pt"})
    homes = {name: file for file, sizes in files.items() for name in sizes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


if __name__ == "__main__":
    write_model(sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
