"""What the tests of each family in vLLM and in SGLang share: the tiny models, their exports, and what must hold."""

import re

from plans import exporter_for, plan_of
from tiny_families import FAMILIES, SPARSE, VARIANTS

from hyperquant.config import catalog
from hyperquant.config.catalog import name_of
from hyperquant.model.engine_names import EngineNames, module_of
from hyperquant.model.expansion import compressed_groups
from hyperquant.model.expansion.quark import scheme_of
from hyperquant.model.folder import read_folder
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.rules import rejects_experts

BATCHES = [[list(range(3, 120))]]

OPTIONAL = ("q_scale", "k_scale", "v_scale", "prob_scale", "zero_point", "g_idx", "g_idx_sort_indices")
"""The parameters that engines have defaults for."""
UNUSED = re.compile(r"language_model\.layers\.[23]\.self_attn\.[kv]_(proj|norm)\.weight$|post_layernorm")
"""Never read: the keys and values of Gemma 4's blocks that share earlier ones, and LLaVA's tower's last norm."""

MODELS = {name: (name, {}) for name in FAMILIES}
MODELS["gemma4_moe"] = VARIANTS["gemma4 with experts"]
MODELS["nemotron_h_latent"] = VARIANTS["nemotron_h with latent experts"]
# vLLM takes only the rates and the heads' sizes of the release.
RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
MODELS["deepseek_v4"] = ("deepseek_v4", {"compress_rates": RATES, "head_dim": 512, "index_head_dim": 128})
LATENT_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k25"):
    MODELS[name] = (name, LATENT_SIZES)
for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
    MODELS[name] = (name, {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
MODELS["glm5_next"] = (
    "glm5_next",
    {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "index_head_dim": 128},
)
MODELS["kimi_linear"] = ("kimi_linear", LATENT_SIZES)
MODELS["minimax_m3"] = (
    "minimax_m3",
    {"head_dim": 128, "rotary_dim": 64, "sparse_attention_config": SPARSE | {"sparse_index_dim": 128}},
)
MODELS["llama4"] = ("llama4", {"attention_chunk_size": 128})


def spell_as_released(config):
    """Engines read these configs only as their makers wrote them, and transformers saves them otherwise."""
    if config["model_type"] == "phimoe":
        # Under transformers' spelling, vLLM would run transformers' class and not its own.
        config["architectures"] = ["PhiMoEForCausalLM"]
    if config["model_type"] == "deepseek_v4":
        for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
            del config[key]
        config["rope_scaling"] = {"type": "yarn", "factor": 1, "original_max_position_embeddings": 512}
        config |= {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "topk_method": "noaux_tc"}
    if config["model_type"] == "mimo_v2_flash":
        config |= {"rope_theta": 5000000, "swa_rope_theta": 10000, "partial_rotary_factor": 0.334}
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": 5000000}
    if config["model_type"] == "kimi_k25":
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        tower = config["vision_config"]
        for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
            tower[f"vt_{key}"] = tower[key]
        for key in ("pos_emb_height", "pos_emb_width", "pos_emb_time"):
            tower[f"init_{key}"] = tower[key]
        tower |= {"mm_hidden_size": tower["hidden_size"], "text_hidden_size": config["text_config"]["hidden_size"]}


def groups_of(folder):
    return in_fused_groups(plan_of(folder, "recipe=ptpc_fp8").selection.schemes)


def mixture(folder, first, scheme="mxfp4", engine=None):
    """The words that exclude every other group of layers, from the `first` on, and give the rest another scheme."""
    engine = engine or catalog.engine("vllm")
    engine_names = EngineNames(read_folder(folder), engine)
    excluded = []
    overrides = []
    for number, group in enumerate(groups_of(folder)):
        modules = dict.fromkeys(map(module_of, group))
        is_rejected = group[0].expert and rejects_experts(read_folder(folder), scheme, engine)
        if is_rejected or (number % 2 == first and not engine_names.needs_quantized(group[0])):
            excluded += modules
        elif not engine_names.ignores_override(group[0]) and not any(engine_names.rejects(it, scheme) for it in group):
            overrides += [f"{module}:{scheme}" for module in modules]
    return [f"recipe.exclude_layers=[{','.join(excluded)}]", f"recipe.layers={{{','.join(overrides)}}}"]


def export(folder, destination, *words):
    exporter = exporter_for(plan_of(folder, "allow_emulated=true", *words))
    exporter.write(BATCHES if exporter.plan.can_run else [], destination)
    return exporter


def layers_in(module):
    """The checkpoint's modules whose weights the engine has put into this module of its own."""
    found = set()
    for tensors in module["parameters"].values():
        found.update(name.rpartition(".")[0] for name in tensors if name.endswith((".weight", ".weight_packed")))
    return found


def scheme_in(entry):
    if entry and "targets" in entry:
        return name_of(compressed_groups.scheme_of(compressed_groups.Group(**entry), "dense"))
    return name_of(scheme_of(entry or {}))


def assert_every_tensor_has_a_parameter(tensors, modules):
    empty = []
    for name, module in modules.items():
        for leaf, held in module["parameters"].items():
            tensors -= set(held)
            if not held and not leaf.endswith(OPTIONAL):
                empty.append(f"{name}.{leaf}")
    lost = sorted(tensors - set(filter(UNUSED.search, tensors)))
    assert not lost, f"no parameter takes {lost}"
    assert not empty, f"no tensor fills {empty}"
