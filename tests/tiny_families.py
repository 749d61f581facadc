"""A tiny seeded model for each family in conf/families/, stored under the names and in the layouts of its releases.

`save_family(folder, "gpt_oss")` saves one. FAMILIES lists them by the name of the family's file.
"""

import copy
import json
import re
from dataclasses import dataclass, field

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

# The tokenizer has 320 tokens and the embedding 384 rows.
IMAGE_TOKEN = 380
_QWEN_TOKENS = {"image_token_id": 380, "video_token_id": 381, "vision_start_token_id": 382, "vision_end_token_id": 383}

_HEADS = {"head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_LATENT = _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_INDEXER = {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 2048}
_DRAFT = {"num_nextn_predict_layers": 1}
_LINEAR_ATTENTION = _HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
_QWEN_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 128}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = tiny.ARCHITECTURES["granitemoe"]
_LFM = {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True, "conv_dim": 128, "block_dim": 128}

_KIMI_LINEAR = {key: value for key, value in _LATENT.items() if "expert" not in key and "group" not in key} | {
    "num_experts": 4,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "mla_use_nope": True,
    "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]}
    | {"head_dim": 32, "num_heads": 4, "short_conv_kernel_size": 4},
}
_MIMO = {key: value for key, value in _DEEPSEEK_EXPERTS.items() if key != "n_shared_experts"} | {
    "head_dim": 96,
    "v_head_dim": 64,
    "swa_head_dim": 96,
    "swa_v_head_dim": 64,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "add_swa_attention_sink_bias": True,
    "sliding_window_size": 16,
    "layernorm_epsilon": 1e-5,
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "layer_types": ["full_attention", "sliding_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
SPARSE = (
    {"use_sparse_attention": True, "sparse_index_dim": 32, "sparse_num_index_heads": 2}
    | {"sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_init_block": 0, "sparse_local_block": 1}
    | {"sparse_score_type": "max", "sparse_attention_freq": [0, 1], "sparse_disable_index_value": [0, 1]}
)
_MINIMAX_M3 = (
    _HEADS
    | tiny.EXPERTS
    | {
        "dense_intermediate_size": 256,
        "shared_intermediate_size": 128,
        "n_shared_experts": 1,
        "rotary_dim": 16,
        "partial_rotary_factor": 0.5,
        "hidden_act": "swigluoai",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "moe_layer_freq": [0, 1],
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "use_gemma_norm": True,
        "sparse_attention_config": SPARSE,
    }
)
_VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_PIXTRAL = _VIT | {"model_type": "pixtral", "image_size": 16, "head_dim": 16}
_QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
_QWEN3_VIT = _QWEN_VIT | {"out_hidden_size": 128, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
_DEEPSTACK_VIT = _QWEN3_VIT | {"deepstack_visual_indexes": [0]}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_QWEN3_5 = _LINEAR_ATTENTION | _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_VL = _HEADS | _mrope(6, 5, 5, mrope_interleaved=True)


def _stack_experts(tensors):
    """Puts all of a block's experts in two tensors, as [experts, out, in]."""
    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        experts = first.removesuffix(".0.down_proj.weight")
        count = sum(name.startswith(experts) for name in tensors) // 3
        stacks = {}
        for leaf in ("gate_proj", "up_proj", "down_proj"):
            stacks[leaf] = torch.stack([tensors.pop(f"{experts}.{number}.{leaf}.weight") for number in range(count)])
        tensors[f"{experts}.gate_up_proj"] = torch.cat([stacks["gate_proj"], stacks["up_proj"]], 1)
        tensors[f"{experts}.down_proj"] = stacks["down_proj"]


def _transpose_experts(tensors):
    """Qwen3-VL's are [experts, in, out]."""
    for name, tensor in tensors.items():
        is_plain_gate_up = name.endswith("experts.gate_up_proj") and tensor.shape[2] == 128
        is_plain_down = name.endswith("experts.down_proj") and tensor.shape[1] == 128
        if is_plain_gate_up or is_plain_down:
            tensors[name] = tensor.mT.contiguous()


def _add_draft_block(tensors):
    """DeepSeek and GLM store a block for multi-token prediction as one more than the config counts."""
    last = max(int(match[1]) for match in map(re.compile(r"model\.layers\.(\d+)").match, tensors) if match)
    draft = f"model.layers.{last + 1}"
    for name in [name for name in tensors if name.startswith(f"model.layers.{last}.")]:
        tensors[name.replace(f"model.layers.{last}", draft)] = tensors[name].clone()
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{draft}.{norm}.weight"] = tensors["model.norm.weight"].clone()
    tensors[f"{draft}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{draft}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors[f"{draft}.eh_proj.weight"] = tensors["model.layers.0.mlp.down_proj.weight"].clone()


def _add_draft_module(tensors):
    """Qwen3-Next and Qwen3.5 store it under `mtp`."""
    for name in list(tensors):
        match = re.fullmatch(r"model\.(?:language_model\.)?layers\.1\.(.*)", name)
        if match:
            tensors[f"mtp.layers.0.{match[1]}"] = tensors[name].clone()
    gains = tensors["mtp.layers.0.input_layernorm.weight"]
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = gains.clone()
    tensors["mtp.fc.weight"] = (0.06 * torch.randn(len(gains), 2 * len(gains))).to(gains)


def _add_unused_kv(tensors):
    """Gemma 4's blocks that share an earlier block's keys and values are released with projections of their own."""
    for name in list(tensors):
        match = re.fullmatch(r"(.*language_model\.layers)\.(\d)\.(self_attn\.[kv]_(?:proj|norm)\.weight)", name)
        if match:
            tensors.setdefault(f"{match[1]}.{int(match[2]) % 2 + 2}.{match[3]}", tensors[name].clone())


def _renaming(*pairs):
    def rename(tensors):
        for name in list(tensors):
            new = name
            for pattern, replacement in pairs:
                new = re.sub(pattern, replacement, new)
            tensors[new] = tensors.pop(name)

    return rename


_IN_VISION_MODEL = _renaming((r"^vision_tower\.", "vision_tower.vision_model."))


@dataclass(frozen=True)
class Tiny:
    model_type: str
    settings: dict = field(default_factory=dict)
    """Of the language model, over tiny.SHAPE."""
    vision: dict | None = None
    outer: dict = field(default_factory=dict)
    """The settings beside text_config and vision_config."""
    edits: tuple = ()
    """What makes the tensors that transformers saves into those of a release."""


FAMILIES = {
    "apertus": Tiny("apertus", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "cohere": Tiny("cohere2", _SLIDING | {"logit_scale": 1.0}),
    "deepseek_v2": Tiny(
        "deepseek_v2", _LATENT | {"q_lora_rank": None, "topk_method": "greedy", "scoring_func": "softmax"}
    ),
    "deepseek_v3": Tiny("deepseek_v3", _LATENT | _DRAFT, edits=(_add_draft_block,)),
    "deepseek_v32": Tiny("deepseek_v32", _LATENT | _INDEXER | _DRAFT, edits=(_add_draft_block,)),
    "deepseek_v4": Tiny(
        "deepseek_v4",
        _INDEXER
        | {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
            "num_key_value_heads": 1,
            "head_dim": 64,
            "q_lora_rank": 64,
            "o_groups": 2,
            "o_lora_rank": 64,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "intermediate_size": 128,
            "sliding_window": 16,
            "swiglu_limit": 1.0,
            "hc_sinkhorn_iters": 3,
        },
        edits=(
            _renaming(
                (r"^model\.", ""),
                (r"^embed_tokens", "embed"),
                (r"^hc_head\.hc_", "hc_head_"),
                (r"\.attn\.norm\.", ".attn.kv_norm."),
            ),
        ),
    ),
    "ernie4_5": Tiny("ernie4_5", _HEADS),
    "ernie4_5_moe": Tiny(
        "ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 128, "moe_num_shared_experts": 1}
    ),
    "exaone4": Tiny("exaone4", _SLIDING),
    "falcon_h1": Tiny(
        "falcon_h1",
        _HEADS
        | {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
        | {"attention_in_multiplier": 0.7, "ssm_in_multiplier": 1.3},
    ),
    "gemma": Tiny("gemma", _HEADS),
    "gemma2": Tiny("gemma2", tiny.ARCHITECTURES["gemma2"]),
    "gemma3": Tiny(
        "gemma3",
        _HEADS | _SLIDING,
        _VIT | {"image_size": 16, "vision_use_head": False},
        {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN, "boi_token_index": 382, "eoi_token_index": 383},
        (_IN_VISION_MODEL,),
    ),
    "gemma4": Tiny(
        "gemma4",
        _HEADS
        | {
            "num_hidden_layers": 4,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 64,
            "vocab_size_per_layer_input": 384,
            "hidden_size_per_layer_input": 32,
            "pad_token_id": 2,
        },
        _VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        {"image_token_id": IMAGE_TOKEN, "video_token_id": 381, "audio_token_id": 382},
        (_add_unused_kv,),
    ),
    "glm4": Tiny("glm4", _HEADS),
    "glm4_moe": Tiny(
        "glm4_moe",
        _HEADS | _DEEPSEEK_EXPERTS | _DRAFT | {"attention_bias": True, "use_qk_norm": True},
        edits=(_add_draft_block,),
    ),
    "glm4_moe_lite": Tiny("glm4_moe_lite", _LATENT | _DRAFT, edits=(_add_draft_block,)),
    "glm5_next": Tiny(
        "glm5_next",
        _LATENT
        | _INDEXER
        | {"qk_rope_head_dim": 0, "linear_head_dim": 32, "linear_num_heads": 4, "hc_sinkhorn_iters": 3}
        | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True, "index_kpool": 4}
        | {"index_kpool_compress": True}
        | {"layer_types": ["linear_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]},
        _QWEN_VIT | {"out_hidden_size": 128, "projection_intermediate_size": 64, "image_size": 16},
        {"image_token_id": IMAGE_TOKEN, "video_token_id": 381},
    ),
    "glm_moe_dsa": Tiny(
        "glm_moe_dsa",
        _LATENT | _INDEXER | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"} | _DRAFT,
        edits=(_add_draft_block,),
    ),
    "gpt_neox": Tiny("gpt_neox", {"num_key_value_heads": 4}),
    "gpt_oss": Tiny("gpt_oss", _HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}),
    "granitemoe": Tiny("granitemoe", _GRANITE),
    "granitemoehybrid": Tiny("granitemoehybrid", tiny.ARCHITECTURES["granitemoehybrid"]),
    "granitemoeshared": Tiny("granitemoeshared", _GRANITE | {"shared_intermediate_size": 128}),
    "hunyuan": Tiny("hunyuan_v1_dense", _HEADS),
    "hunyuan_moe": Tiny("hunyuan_v1_moe", _HEADS | {"num_experts": 4, "moe_topk": 2, "intermediate_size": 128}),
    "hy_v3": Tiny(
        "hy_v3",
        _HEADS
        | _EXPERTS
        | {"mlp_layer_types": ["dense", "sparse"], "first_k_dense_replace": 1}
        | {"expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    ),
    "idefics3": Tiny("idefics3", {"model_type": "llama"}, _VIT | {"image_size": 16}, {"image_token_id": IMAGE_TOKEN}),
    "jamba": Tiny(
        "jamba",
        {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    "kimi_k25": Tiny(
        "kimi_k25",
        _LATENT | {"model_type": "kimi_k2"},
        _VIT | {"pos_emb_height": 4, "pos_emb_width": 4},
        _QWEN_TOKENS | {"projection_hidden_size": 32, "tie_word_embeddings": False},
        (_renaming((r"\.model\.blocks\.", ".model.layers."), (r"^model\.mm_", "mm_"), (r"encoder\.patch_", "patch_")),),
    ),
    "kimi_linear": Tiny("kimi_linear", _KIMI_LINEAR, edits=(_renaming((r"block_sparse_moe(?=\.\w+_proj)", "mlp")),)),
    "lfm2": Tiny("lfm2", _LFM | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": Tiny("lfm2_moe", _LFM | _EXPERTS | {"num_dense_layers": 1}),
    "llama": Tiny("llama", tiny.ARCHITECTURES["llama"]),
    "llama4": Tiny(
        "llama4",
        _HEADS
        | {"num_local_experts": 4, "intermediate_size_mlp": 256, "interleave_moe_layer_step": 2}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 16},
        _VIT
        | {"image_size": 16, "intermediate_size": 128}
        | {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
        {"image_token_index": IMAGE_TOKEN, "boi_token_index": 382, "eoi_token_index": 383},
    ),
    "llava": Tiny(
        "llava",
        {"model_type": "qwen2"},
        _VIT | {"model_type": "clip_vision_model", "image_size": 8},
        {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1, "image_seq_length": 4},
        (_IN_VISION_MODEL,),
    ),
    "mimo_v2": Tiny("mimo_v2_flash", _MIMO),
    "minimax_m2": Tiny(
        "minimax_m2",
        _HEADS | tiny.EXPERTS | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "minimax_m3": Tiny(
        "minimax_m3_vl",
        _MINIMAX_M3,
        _VIT
        | {"image_size": 16, "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2}}
        | {"position_embedding_type": "rope", "rope_mode": "3d", "vision_segment_max_frames": 4},
        {"image_token_index": IMAGE_TOKEN, "video_token_index": 381, "projector_hidden_size": 128},
    ),
    "mistral3": Tiny(
        "mistral3",
        _HEADS | {"model_type": "mistral", "sliding_window": None},
        _PIXTRAL,
        {"image_token_index": IMAGE_TOKEN, "tie_word_embeddings": False},
    ),
    "mistral4": Tiny(
        "mistral3",
        _LATENT | {"model_type": "mistral4"},
        _PIXTRAL,
        {"image_token_index": IMAGE_TOKEN, "tie_word_embeddings": False},
    ),
    "mixtral": Tiny("mixtral", tiny.EXPERTS),
    "nemotron": Tiny("nemotron"),
    "nemotron_h": Tiny(
        "nemotron_h",
        _HEADS
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "use_mamba_kernels": False}
        | {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
        | {"n_routed_experts": 4, "moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128},
    ),
    "olmo3": Tiny("olmo3", _SLIDING),
    "olmoe": Tiny("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}),
    "phi": Tiny("phi"),
    "phi3": Tiny("phi3"),
    "phimoe": Tiny("phimoe", tiny.EXPERTS | {"attention_bias": True, "lm_head_bias": True}),
    "qwen": Tiny("qwen3", _HEADS),
    "qwen2_moe": Tiny("qwen2_moe", _QWEN_SHARED),
    "qwen2_vl": Tiny(
        "qwen2_5_vl",
        _mrope(4, 6, 6),
        _QWEN_VIT | {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [0]},
        _QWEN_TOKENS,
    ),
    "qwen3_5": Tiny("qwen3_5", _QWEN3_5, _QWEN3_VIT, _QWEN_TOKENS, (_add_draft_module,)),
    "qwen3_5_moe": Tiny(
        "qwen3_5_moe", _QWEN3_5 | _QWEN_SHARED, _QWEN3_VIT, _QWEN_TOKENS, (_stack_experts, _add_draft_module)
    ),
    "qwen3_moe": Tiny("qwen3_moe", tiny.ARCHITECTURES["qwen3_moe"]),
    "qwen3_next": Tiny("qwen3_next", _LINEAR_ATTENTION | _QWEN_SHARED, edits=(_add_draft_module,)),
    "qwen3_vl": Tiny("qwen3_vl", _QWEN3_VL, _DEEPSTACK_VIT, _QWEN_TOKENS),
    "qwen3_vl_moe": Tiny(
        "qwen3_vl_moe",
        _QWEN3_VL | _EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True, "tie_word_embeddings": False},
        _DEEPSTACK_VIT,
        _QWEN_TOKENS,
        (_transpose_experts,),
    ),
    "seed_oss": Tiny("seed_oss", _HEADS),
    "starcoder2": Tiny("starcoder2"),
}

# Models of a family that are built otherwise than its tiny one, with the changes that make them so.
VARIANTS = {
    "gemma4 with experts": (
        "gemma4",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    ),
    "nemotron_h with latent experts": ("nemotron_h", {"moe_latent_size": 64}),
    "falcon_h1 with a gated norm": ("falcon_h1", {"mamba_rms_norm": True}),
    "deepseek_v32 with few keys": ("deepseek_v32", {"index_topk": 8}),
    "glm_moe_dsa with few keys": ("glm_moe_dsa", {"index_topk": 8}),
}


def save_family(folder, name, dtype=torch.bfloat16, seed=0, **changes):
    """Saves the tiny model of the family with this file name, with a tokenizer. `changes` go to its language model."""
    family = FAMILIES[name]
    torch.manual_seed(seed)
    settings = tiny.SHAPE | family.settings | changes
    auto_class = transformers.AutoModelForCausalLM
    if family.vision is not None:
        settings = {"text_config": settings, "vision_config": family.vision, **family.outer}
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(settings)))
    _randomize(model)
    model.to(dtype).save_pretrained(folder)

    if family.edits:
        tensors = load_file(folder / "model.safetensors")
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        for edit in family.edits:
            edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # transformers leaves out some keys that releases have and engines read.
    config = json.loads((folder / "config.json").read_text())
    if family.vision is None:
        config = family.settings | changes | config
    elif family.model_type == "qwen2_5_vl":
        config = config.pop("text_config") | config
    else:
        config["text_config"] = config["text_config"] | family.settings | changes
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tiny.make_tokenizer().save_pretrained(folder)
    if family.vision is not None:
        (folder / "preprocessor_config.json").write_text("{}")
    (folder / "LICENSE").write_text("A test model, free for any use.\n")
    return folder


@torch.no_grad()
def _randomize(model):
    """Gains of 1, and biases or matrices of 0, would hide an algorithm that mishandles them."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif "norm" in name or name.endswith(("bias", "sinks")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif tensor.dim() > 1 and not tensor.any():
            tensor += 0.06 * torch.randn_like(tensor)
