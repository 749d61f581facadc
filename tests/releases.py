"""Tiny models that are stored as this year's large releases are, with layers wide enough for blocks of 128."""

import re
from dataclasses import dataclass, field, replace

import torch
from helpers import edit_json, edit_tensors
from in_engines import LATENT_SIZES, MODELS
from quantized_sources import save_release
from tiny_families import save_family

_LATENT = LATENT_SIZES | {"q_lora_rank": 128, "moe_layer_freq": 1}
_ONLY_EXPERTS = r"^(?!.*\.experts\.)"
MXFP4, INT4 = "recipe=mxfp4_moe_fp8", "recipe=int4_moe"
ALL_INT4 = f"{INT4} recipe.include_layers=[]"
# INT4 takes more bytes than MXFP4, so a release in MXFP4 keeps its experts, which an MI300X runs with 16-bit inputs.
AS_RELEASED = "recipe=ptpc_fp8 recipe.exclude_layers=[experts]"


def _as_kimi_k3(folder):
    """transformers has only Kimi Linear, to which this adds K3's gates, latent experts, mixed residuals and wrapper."""

    def extend(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if re.search(r"\.g_[ab]_proj", name)]:
            del tensors[name]
        shapes = {"layers.0.self_attn.g_proj": (128, 128), "layers.1.self_attn.g_proj": (512, 128)}
        shapes |= {f"layers.1.block_sparse_moe.routed_expert_{side}_proj": (128, 128) for side in ("down", "up")}
        for mixed in ("output_attn", *(f"layers.{n}.{part}" for n in (0, 1) for part in ("self_attention", "mlp"))):
            shapes |= {f"{mixed}_res_proj": (1, 128), f"{mixed}_res_norm": (128,)}
        tensors |= {f"model.{name}.weight": (0.06 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    def wrap(config):
        text = config | {"routed_expert_hidden_size": 128, "attn_res_block_size": 2, "mla_use_output_gate": True}
        text["architectures"] = ["KimiLinearForCausalLM"]
        text["linear_attn_config"]["use_full_rank_gate"] = True
        text["num_nextn_predict_layers"] = 0
        config.clear()
        config.update(model_type="kimi_k3", architectures=["KimiK3ForConditionalGeneration"], text_config=text)

    edit_tensors(folder, extend)
    edit_json(folder / "config.json", wrap)


def _as_kimi_k25(folder):
    edit_json(folder / "config.json", lambda config: config.update(architectures=["KimiK25ForConditionalGeneration"]))


def _with_draft(folder, copies, joins, norms, **settings):
    """Copies the tensors under each of `copies` to a draft head, and gives that its joining layer and its norms."""

    def add(tensors):
        for old, new in copies.items():
            tensors |= {
                new + name.removeprefix(old): it.clone() for name, it in tensors.items() if name.startswith(old)
            }
        torch.manual_seed(0)
        tensors[f"{joins}eh_proj.weight"] = (0.06 * torch.randn(128, 256)).bfloat16()
        for norm in (f"{joins}enorm", f"{joins}hnorm", *norms):
            tensors[f"{norm}.weight"] = torch.ones(128).bfloat16()

    edit_tensors(folder, add)
    edit_json(folder / "config.json", lambda config: config.get("text_config", config).update(settings))


def _as_nemotron_3(folder):
    copies = {"backbone.layers.1.": "mtp.layers.0.", "backbone.layers.2.": "mtp.layers.1."}
    settings = {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E", "time_step_limit": [0.0, 1e308]}
    _with_draft(folder, copies, "mtp.layers.0.", ["mtp.layers.1.final_layernorm"], **settings)


def _as_minimax_m3(folder):
    draft = "language_model.model.mtp.layers.0."
    copies = {"language_model.model.layers.1.": f"{draft}transformer_layer."}
    _with_draft(folder, copies, draft, [f"{draft}final_layernorm"], num_mtp_modules=1)


def _as_mimo(folder):
    draft = "model.mtp.layers.0."
    copies = {"model.layers.1.self_attn.": f"{draft}self_attn.", "model.layers.0.mlp.": f"{draft}mlp."}
    norms = [draft + norm for norm in ("input_layernorm", "pre_mlp_layernorm", "final_layernorm")]
    _with_draft(folder, copies, draft, norms)


def _with_draft_of_deepseek_v4(folder):
    def add(tensors):
        for name in [name for name in tensors if name.startswith("layers.1.") and not re.search("compr|index", name)]:
            tensors[name.replace("layers.1", "mtp.0")] = tensors[name].clone()
        for name in [name for name in tensors if name.startswith("hc_head_")]:
            tensors[f"mtp.0.{name}"] = tensors[name].clone()
        for norm in ("enorm", "hnorm", "norm"):
            tensors[f"mtp.0.{norm}.weight"] = tensors["norm.weight"].clone()
        for layer in ("e_proj", "h_proj"):
            tensors[f"mtp.0.{layer}.weight"] = tensors["layers.1.ffn.shared_experts.w1.weight"].clone()

    edit_tensors(folder, add)


@dataclass(frozen=True)
class Release:
    family: str
    storage: str | None = None
    sizes: dict = field(default_factory=dict)
    plain: str = "^$"
    """A pattern of the tensors that the release leaves unquantized."""
    edit: object = None
    commands: tuple[str, str] = (MXFP4, INT4)
    """The words for an MI355X, and those for an MI300X."""


_V4 = MODELS["deepseek_v4"][1] | {"q_lora_rank": 128, "o_lora_rank": 128, "num_nextn_predict_layers": 1}
RELEASES = {
    "DeepSeek-V3": Release("deepseek_v3", "block_fp8", _LATENT),
    "DeepSeek-V3.1-NVFP4": Release(
        "deepseek_v3", "modelopt_nvfp4", _LATENT, r"attn\.(q|kv)_|layers\.2\.", commands=(MXFP4, ALL_INT4)
    ),
    "DeepSeek-V4-Flash": Release(
        "deepseek_v4",
        "deepseek_v4",
        _V4,
        edit=_with_draft_of_deepseek_v4,
        commands=(MXFP4, f"{INT4} recipe.include_layers=[shared_experts]"),
    ),
    "GLM-5.2-FP8": Release("glm_moe_dsa", "block_fp8", _LATENT | {"index_head_dim": 128}),
    "Kimi-K2-Instruct": Release("deepseek_v3", "block_fp8", _LATENT),
    "Kimi-K2.5": Release(
        "kimi_k25", "int4", _LATENT | {"architectures": ["DeepseekV3ForCausalLM"]}, _ONLY_EXPERTS, _as_kimi_k25
    ),
    "Kimi-K3": Release("kimi_linear", "compressed_mxfp4", _LATENT, _ONLY_EXPERTS, _as_kimi_k3, (MXFP4, AS_RELEASED)),
    "Llama-3.1-70B-Instruct-FP8": Release(
        "llama", "modelopt_fp8", {"tie_word_embeddings": False}, commands=("recipe=mxfp4", ALL_INT4)
    ),
    "MiniMax-M2.5": Release("minimax_m2", "block_fp8", {"head_dim": 128, "use_qk_norm": True}),
    "MiniMax-M3": Release("minimax_m3", sizes=MODELS["minimax_m3"][1], edit=_as_minimax_m3),
    "Nemotron-3-Ultra": Release("nemotron_h", sizes={"moe_latent_size": 64, "n_groups": 8}, edit=_as_nemotron_3),
    "Qwen3.5-397B-A17B": Release("qwen3_5_moe", sizes=MODELS["qwen3_5_moe"][1] | {"full_attention_interval": 2}),
    "gpt-oss-120b": Release("gpt_oss", "gpt_oss", commands=(MXFP4, AS_RELEASED)),
}


OTHERS = {
    "MiMo-V2-Flash": Release("mimo_v2", "block_fp8", plain="self_attn", edit=_as_mimo),
    "GLM-4.7-FP8": Release("glm4_moe", "block_fp8", {"head_dim": 128}),
    "Qwen3.5-FP8": replace(RELEASES["Qwen3.5-397B-A17B"], storage="block_fp8", plain=r"in_proj_[ab]|attn\.[qkvo]_"),
}
WITH_A_DRAFT = [
    "DeepSeek-V3",
    "DeepSeek-V4-Flash",
    "GLM-5.2-FP8",
    "MiniMax-M3",
    "Nemotron-3-Ultra",
    "Qwen3.5-397B-A17B",
]
WITH_A_DRAFT += OTHERS


def save(folder, name):
    """Saves the tiny release of this name, and returns its folder."""
    release = (RELEASES | OTHERS)[name]
    original = save_family(folder / "original", release.family, **release.sizes)
    if release.edit:
        release.edit(original)
    if release.storage is None:
        return original
    return save_release(original, folder, release.storage, name.startswith(("Kimi-K2.", "Kimi-K3")), release.plain)[0]
