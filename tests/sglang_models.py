"""A tiny model of each model type, with the keys that SGLang reads from a release's config.json."""

from dataclasses import replace
from unittest.mock import patch

from helpers import edit_json
from in_engines import MODELS as OF_EACH_FAMILY
from tiny_families import FAMILIES, Tiny, save_family

MODELS = {}
for case, (name, changes) in OF_EACH_FAMILY.items():
    MODELS[case] = replace(FAMILIES[name], settings=FAMILIES[name].settings | changes)


def _changed(case, **changes):
    return replace(MODELS[case], settings=MODELS[case].settings | changes)


# Releases have these keys and sizes. transformers has defaults for them, or takes others, and SGLang does not.
_AS_RELEASED = {
    "deepseek_v2 deepseek_v3 deepseek_v32 glm_moe_dsa": {"moe_layer_freq": 1},
    "exaone4": {"sliding_window_pattern": "LG"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "hunyuan hunyuan_moe minimax_m2": {"use_qk_norm": True},
    "hunyuan_moe": {"moe_intermediate_size": [128, 128], "use_mixed_mlp_moe": True, "num_shared_expert": [1, 1]},
    "kimi_k25": {"moe_layer_freq": 1, "architectures": ["DeepseekV3ForCausalLM"]},
    "kimi_linear": {"q_lora_rank": None},
    "nemotron_h nemotron_h_latent": {"n_groups": 8},
    "olmoe": {"num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 512},
    "qwen3_5 qwen3_5_moe qwen3_next": {"full_attention_interval": 2},
}
for cases, changes in _AS_RELEASED.items():
    for case in cases.split():
        MODELS[case] = _changed(case, **changes)

# The model types for which a family's tiny model does not stand, since SGLang has a class for each type.
_QWEN2_TOWER = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2, "patch_size": 4, "in_chans": 3}
MODELS |= {
    "command_r": Tiny("cohere"),
    "gemma4_moe_text": Tiny("gemma4_text", MODELS["gemma4_moe"].settings),
    "kimi_k2": MODELS["deepseek_v3"],
    "minimax_m3_untyped": MODELS["minimax_m3"],
    "llava_llama": _changed("llava", model_type="llama"),
    "ministral3_with_tower": _changed("mistral3", model_type="ministral3"),
    "pixtral": replace(MODELS["mistral3"], model_type="llava"),
    "qwen2_vl_first": replace(MODELS["qwen2_vl"], model_type="qwen2_vl", vision=_QWEN2_TOWER),
    "smolvlm": replace(MODELS["idefics3"], model_type="smolvlm"),
}
for name in ("granite", "ministral", "ministral3", "mistral", "olmo2", "qwen2", "smollm3"):
    MODELS[name] = Tiny(name, {"head_dim": 32})
for name in ("gemma3", "llama4", "qwen3_5", "qwen3_5_moe"):
    MODELS[f"{name}_text"] = Tiny(f"{name}_text", MODELS[name].settings)


def save(folder, case, **changes):
    """Saves the tiny model that MODELS has under this name."""
    with patch.dict(FAMILIES, {case: MODELS[case]}):
        save_family(folder, case, **changes)
    if case == "kimi_k2":
        # transformers has no model of this type to save.
        edit_json(folder / "config.json", lambda config: config.update(model_type="kimi_k2"))
    if case == "minimax_m3_untyped":
        # The release gives its language model no type.
        edit_json(folder / "config.json", lambda config: config["text_config"].pop("model_type"))
    return folder
