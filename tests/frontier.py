"""Models with DeepSeek V3's architecture at any size, as headers only. The benchmarks use them too."""

import json
import math
import struct
from dataclasses import replace
from functools import partial

from hyperquant.formats.quark import stored_as
from hyperquant.formats.shard_sizes import layer_tensors

DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 0,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
AS_RELEASED = {
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
"""The release is in block FP8, and has one block more for multi-token prediction."""

BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


def write_model(folder, fill=None, **changes):
    """Writes a shard for each block, and returns the folder.

    `fill(name, dtype, shape)` gives a tensor's bytes. Without it the files are sparse, and take no disk.
    """
    config = DEEPSEEK_V3 | changes
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    parts = [_ends(config)]
    for block in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        parts.append(_block(config, block))
    weight_map = {}
    for number, tensors in enumerate(parts):
        shard = f"model-{number:05}.safetensors"
        _write_shard(folder / shard, tensors, fill)
        weight_map.update(dict.fromkeys(tensors, shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _ends(config):
    table = ("BF16", (config["vocab_size"], config["hidden_size"]))
    norm = ("BF16", (config["hidden_size"],))
    return {"model.embed_tokens.weight": table, "model.norm.weight": norm, "lm_head.weight": table}


def _block(config, number):
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    matrices = {
        "self_attn.q_a_proj": (q_rank, width),
        "self_attn.q_b_proj": (heads * (plain + rotary), q_rank),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rotary, width),
        "self_attn.kv_b_proj": (heads * (plain + value), kv_rank),
        "self_attn.o_proj": (width, heads * value),
    }
    tensors = {
        "input_layernorm.weight": ("BF16", (width,)),
        "post_attention_layernorm.weight": ("BF16", (width,)),
        "self_attn.q_a_layernorm.weight": ("BF16", (q_rank,)),
        "self_attn.kv_a_layernorm.weight": ("BF16", (kv_rank,)),
    }
    mlps = {"mlp": config["intermediate_size"]}
    if number >= config["first_k_dense_replace"]:
        experts = config["n_routed_experts"]
        mlps = {"mlp.shared_experts": config["moe_intermediate_size"]}
        for expert in range(experts):
            mlps[f"mlp.experts.{expert}"] = config["moe_intermediate_size"]
        tensors["mlp.gate.weight"] = ("BF16", (experts, width))
        tensors["mlp.gate.e_score_correction_bias"] = ("F32", (experts,))
    for module, inner in mlps.items():
        matrices[f"{module}.gate_proj"] = matrices[f"{module}.up_proj"] = (inner, width)
        matrices[f"{module}.down_proj"] = (width, inner)
    if number >= config["num_hidden_layers"]:
        table = ("BF16", (config["vocab_size"], width))
        tensors["embed_tokens.weight"] = tensors["shared_head.head.weight"] = table
        tensors["eh_proj.weight"] = ("BF16", (width, 2 * width))

    for module, (rows, columns) in matrices.items():
        if "quantization_config" in config:
            tensors[f"{module}.weight"] = ("F8_E4M3", (rows, columns))
            tensors[f"{module}.weight_scale_inv"] = ("F32", (math.ceil(rows / 128), math.ceil(columns / 128)))
        else:
            tensors[f"{module}.weight"] = ("BF16", (rows, columns))
    return {f"model.layers.{number}.{name}": tensor for name, tensor in tensors.items()}


def _write_shard(path, tensors, fill):
    header = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if fill is None:
            file.truncate(file.tell() + end)
            return
        for name, (dtype, shape) in tensors.items():
            file.write(fill(name, dtype, shape))


def export_of(plan, quantization_config):
    """The headers of the plan's export, with no files."""
    tensors = dict(plan.source.tensors)
    for layer, scheme in plan.selection.schemes.items():
        tensors.update(layer_tensors(layer, scheme, plan.source.dtype, partial(stored_as, plan)))
    config = plan.source.config | {"quantization_config": quantization_config}
    return replace(plan.source, config=config, tensors=tensors)
