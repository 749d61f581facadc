"""Each family's tiny model under the keys with which its makers write config.json, and without transformers' defaults.

Releases spell RoPE, the blocks' kinds and the dtype in older ways, or in their own, and name code of their own. The
sizes are cut to the tiny model's.
"""

import json

import tiny
import torch
from helpers import config_of
from tiny_families import FAMILIES, save_family


def _rope(theta, kind=None, factor=None, spelt="rope_type", **more):
    scaling = kind and {spelt: kind, "factor": factor, "original_max_position_embeddings": 16, **more}
    return {"rope_theta": theta, "rope_scaling": scaling}


def _own_code(stem):
    return {"auto_map": {"AutoConfig": f"configuration_{stem}.Config", "AutoModelForCausalLM": f"modeling_{stem}.LM"}}


_BETAS = {"beta_fast": 32, "beta_slow": 1}
_LLAMA3 = _rope(500000.0, "llama3", 8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_DEEPSEEK_YARN = _rope(10000, "yarn", 32, "type", mscale=1.0, mscale_all_dim=1.0, **_BETAS)
_ROUTING = {"moe_layer_freq": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_DEEPSEEK = _DEEPSEEK_YARN | _ROUTING | {"n_group": 2, "topk_group": 1, "ep_size": 1} | _own_code("deepseek")
_QWEN = _rope(1000000.0) | {"max_window_layers": 2, "sliding_window": None, "use_sliding_window": False}
_QWEN_MOE = _QWEN | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_INTERLEAVED = {"mrope_interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"}
_QWEN3_VL = {"rope_parameters": ..., "rope_theta": 5000000, "rope_scaling": _INTERLEAVED}
_QWEN3_5 = {"attn_output_gate": True, "full_attention_interval": 2, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
_GRANITE = _rope(1500000.0) | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
_LONG = {"long_factor": [1.0 + step for step in range(16)], "short_factor": [1.0 + step / 20 for step in range(16)]}
_HUNYUAN = {"use_qk_norm": True, "use_cla": False, "rope_theta": 10000.0} | _own_code("hunyuan")
_HUNYUAN["rope_scaling"] = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "mscale": 1.0, **_BETAS}

RELEASED = {
    "apertus": _LLAMA3 | {"rope_parameters": ..., "qk_norm": True, "post_norm": False, "hidden_act": "xielu"},
    "cohere": _rope(50000) | {"layer_types": ..., "sliding_window_pattern": 2, "logit_scale": 0.25, "rotary_pct": 1.0},
    "deepseek_v2": _DEEPSEEK | {"n_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK_YARN | _ROUTING,
    "deepseek_v4": _rope(10000, "yarn", 16, "type", **_BETAS)
    | dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates", "intermediate_size"), ...)
    | {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "compress_rope_theta": 160000, "qk_rope_head_dim": 16}
    | {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
    "ernie4_5": _rope(500000.0) | {"use_bias": False},
    "ernie4_5_moe": _rope(500000.0) | {"moe_layer_start_index": 1, "moe_layer_interval": 1, "moe_use_aux_free": True},
    "exaone4": _LLAMA3 | {"sliding_window_pattern": "LG"},
    "falcon_h1": _rope(100000000000)
    | {"key_multiplier": 0.4, "mlp_multipliers": [0.6, 0.3], "lm_head_multiplier": 0.5},
    "gemma": _rope(10000.0) | {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"},
    "gemma2": _rope(10000.0) | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"layer_types": ..., "sliding_window_pattern": 2, "rope_local_base_freq": 10000.0}
    | {"rope_theta": 1000000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": {"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision", "tie_word_embeddings": True},
    "glm4": _rope(10000.0) | {"partial_rotary_factor": 0.5},
    "glm4_moe": _rope(1000000) | _ROUTING | {"partial_rotary_factor": 0.5},
    "glm4_moe_lite": _rope(1000000) | _ROUTING | {"partial_rotary_factor": 1.0},
    "glm5_next": _ROUTING | {"swiglu_limit": 10.0},
    "glm_moe_dsa": _ROUTING
    | {"rope_interleave": True, "indexer_rope_interleave": True}
    | {"rope_parameters": {"rope_theta": 1000000, "rope_type": "default"}},
    "gpt_neox": {"rotary_pct": 0.25, "rotary_emb_base": 10000, "use_parallel_residual": True},
    "gpt_oss": _rope(150000, "yarn", 32.0, truncate=False, **_BETAS) | {"experts_per_token": 2, "swiglu_limit": 7.0},
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE | {"normalization_function": "rmsnorm", "mamba_n_groups": 1},
    "granitemoeshared": _GRANITE,
    "hunyuan": _HUNYUAN,
    "hunyuan_moe": _HUNYUAN | {"moe_topk": [2, 2], "num_shared_expert": [1, 1], "use_mixed_mlp_moe": True},
    "hy_v3": {"rope_parameters": {"rope_theta": 11158840.0, "rope_type": "default"}, "router_scaling_factor": 2.8},
    "idefics3": _rope(100000) | {"rope_interleaved": False, "qk_layer_norms": False},
    "jamba": {"expert_layer_period": 2, "expert_layer_offset": 1, "sliding_window": None} | _own_code("jamba"),
    "kimi_k25": _DEEPSEEK | {"n_group": 1, "num_nextn_predict_layers": 0, "tie_word_embeddings": False},
    "kimi_linear": {"moe_layer_freq": 1, "moe_renormalize": True, "routed_scaling_factor": 2.4} | _own_code("kimi"),
    "lfm2": {"layer_types": ..., "full_attn_idxs": [1], "conv_L_cache": 3, "rope_theta": 1000000.0, "norm_eps": 1e-5},
    "lfm2_moe": {"rope_theta": 1000000.0, "use_expert_bias": True, "norm_topk_prob": True, "conv_L_cache": 3},
    "llama": _LLAMA3 | {"pretraining_tp": 1},
    "llama4": _rope(500000.0) | {"use_qk_norm": True, "attn_temperature_tuning": True, "floor_scale": 8},
    "llava": _QWEN,
    "mimo_v2": {"attention_value_scale": 0.707, "norm_topk_prob": True} | _own_code("mimo_v2_flash"),
    "minimax_m2": {"rope_theta": 5000000, "rotary_dim": 16, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    | {"use_mtp": True, "num_mtp_modules": 3, "shared_intermediate_size": 0}
    | _own_code("minimax_m2"),
    "minimax_m3": {"rope_theta": 5000000, "use_gemma_norm": True, "qk_norm_type": "per_head", "swiglu_limit": 7.0},
    "mistral3": {"rope_theta": 1000000000.0},
    "mistral4": {"rope_interleave": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    "mixtral": {"rope_theta": 1000000, "sliding_window": None},
    "nemotron": {"rope_theta": 10000, "partial_rotary_factor": 0.5, "norm_eps": 1e-5},
    "nemotron_h": _ROUTING | {"conv_kernel": 4, "expand": 2, "time_step_min": 0.001} | _own_code("nemotron_h"),
    "olmo3": _rope(500000, "yarn", 8.0, attention_factor=1.2, **_BETAS),
    "olmoe": _rope(10000.0) | {"clip_qkv": None, "norm_topk_prob": False},
    "phi": _rope(10000.0) | {"partial_rotary_factor": 0.5, "qk_layernorm": False},
    "phi3": {"rope_theta": 10000.0, "rope_scaling": {"type": "longrope", **_LONG}, "sliding_window": 262144}
    | {"original_max_position_embeddings": 64}
    | _own_code("phi3"),
    "phimoe": _rope(10000.0) | {"router_jitter_noise": 0.01, "input_jitter_noise": 0.01} | _own_code("phimoe"),
    "qwen": _QWEN,
    "qwen2_moe": _QWEN_MOE | {"norm_topk_prob": False},
    "qwen2_vl": _QWEN | {"rope_parameters": ..., "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": _QWEN_MOE,
    "qwen3_next": _QWEN_MOE | {"layer_types": ..., "full_attention_interval": 2, "partial_rotary_factor": 0.25},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "seed_oss": {"rope_theta": 10000000.0, "rope_scaling": {"rope_type": "default"}, "attention_out_bias": False},
    "starcoder2": {"rope_theta": 999999.4, "sliding_window": 16, "norm_type": "layer_norm", "mlp_type": "default"},
}
"""The keys of each family's language model. A key whose value is ... is one that its releases lack."""


def save_as_released(folder, name, **changes):
    """Saves the family's tiny model in FP32, with a config.json of nothing but its sizes and its releases' keys."""
    family = FAMILIES[name]
    keys = tiny.SHAPE | family.settings | RELEASED[name] | changes | {"torch_dtype": "float32"}
    keys = {key: value for key, value in keys.items() if value is not ...}
    sizes = {}
    if name == "deepseek_v4":
        sizes = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}
    saved = config_of(save_family(folder, name, torch.float32, **sizes))
    config = {"architectures": saved["architectures"], "model_type": saved["model_type"]}
    if "text_config" in saved:
        config |= family.outer | {"text_config": keys, "vision_config": saved["vision_config"]}
    elif family.vision:
        config |= family.outer | keys | {"vision_config": saved["vision_config"]}
    else:
        config |= keys
    (folder / "config.json").write_text(json.dumps(config))
    return folder
