"""An adapter, merged as it is read, against peft's own merge."""

import dataclasses
import random
import shutil

import peft
import pytest
import torch
from adapters import (
    WEIGHTS,
    all_of,
    differing,
    edit_adapter,
    load_base,
    merged_by_peft,
    require_pefts_merge,
    save_adapter,
    set_options,
)
from helpers import edit_tensors, tensors_in
from quantized_sources import save_release
from safetensors.torch import save_file
from tiny_families import FAMILIES, save_family

from hyperquant import RequestError
from hyperquant.core.conf import read_conf
from hyperquant.model.adapter.options import LoraOptions
from hyperquant.model.locate import open_model
from hyperquant.runtime import merge
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole

ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

# The tiny llama ties its head, mistral does not, and qwen2 has biases.
OPTIONS = {
    "all-linear": ("llama", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "a regex": ("llama", {"target_modules": r".*\.1\.mlp\.\w+_proj", "exclude_modules": ["up_proj"]}),
    "some blocks": ("llama", {"layers_to_transform": 0, "layers_pattern": "layers"}),
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2, r"1\.mlp.*": 6}, "alpha_pattern": {"q_proj": 20}},
    ),
    "fan_in_fan_out": ("llama", {"fan_in_fan_out": True}),
    "DoRA": ("llama", {"use_dora": True}),
    "DoRA on the ends": ("mistral", {"use_dora": True, "target_modules": ENDS}),
    "all biases": ("qwen2", {"bias": "all"}),
    "its layers' biases": ("qwen2", {"bias": "lora_only"}),
    "biases in a saved module": ("qwen2", {"bias": "all", "modules_to_save": ["k_proj"]}),
    "lora_bias": ("qwen2", {"lora_bias": True, "bias": "all", "target_modules": ["q_proj"]}),
    "saved norms and ends": ("mistral", {"modules_to_save": [*ENDS, "input_layernorm", "norm"]}),
    "saved ends, tied": ("llama", {"modules_to_save": ENDS}),
    "a saved head, tied": ("llama", {"modules_to_save": ["lm_head"]}),
    "a saved embedding, tied": ("llama", {"modules_to_save": ["embed_tokens"]}),
    "saved ends that stay tied": ("llama", {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "updated ends": ("mistral", {"target_modules": ENDS}),
    "an updated head and a saved embedding": (
        "llama",
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ),
    "added tokens": ("mistral", {"vocabulary": 392}),
    "added tokens, tied": ("llama", {"vocabulary": 392}),
    "added tokens in saved ends": ("llama", {"vocabulary": 392, "modules_to_save": ENDS}),
    "added tokens in updated ends": ("mistral", {"vocabulary": 392, "target_modules": ENDS}),
    "fewer tokens": ("mistral", {"vocabulary": 322}),
    "trained tokens, tied": ("llama", {"trainable_token_indices": [7, 3]}),
    "trained added tokens": ("llama", {"vocabulary": 392, "trainable_token_indices": [390, 385]}),
    "trained tokens in both ends": ("mistral", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 2]}}),
    "other trained tokens, tied": ("llama", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 2]}}),
    "PiSSA": ("llama", {"init_lora_weights": "pissa"}),
    "OLoRA": ("llama", {"init_lora_weights": "olora"}),
    "gaussian": ("llama", {"init_lora_weights": "gaussian"}),
    "orthogonal": ("llama", {"init_lora_weights": "orthogonal"}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "nora": ("llama", {"init_lora_weights": "nora"}),
    "a pickle": ("qwen2", {"modules_to_save": ["norm"], "saving": {"safe_serialization": False}}),
    "experts one by one": ("mixtral", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "one parameter of the experts": ("qwen3_moe", EXPERTS | {"target_parameters": ["experts.down_proj"]}),
    "stacked experts": ("granitemoe", EXPERTS),
    "all-linear with experts": ("qwen3_moe", {"target_modules": "all-linear"}),
    "a router's parameter": ("mixtral", {"target_parameters": ["gate.weight"], "target_modules": ["q_proj"]}),
}
QUICK = [
    "patterns",
    "DoRA on the ends",
    "lora_bias",
    "biases in a saved module",
    "a saved embedding, tied",
    "added tokens in saved ends",
    "trained added tokens",
    "PiSSA",
    "a pickle",
    "experts one by one",
    "gemma3",
    "gpt_oss",
]


def cases(names):
    """All but the quick ones are left to `make test-engines`."""
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(OPTIONS))
def test_the_merge_has_pefts_bytes(case, model, tmp_path):
    model_type, options = OPTIONS[case]
    save_adapter(tmp_path, model(model_type), **options)
    require_pefts_merge(tmp_path, model(model_type), options.get("vocabulary"))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_and_types_has_pefts_bytes(seed, model, tmp_path):
    randomness = random.Random(seed)
    base = model("qwen2", dtype=[torch.float16, torch.float32, torch.bfloat16][seed % 3])
    options = {
        "r": randomness.choice([1, 3, 16, 64]),
        "lora_alpha": randomness.choice([1, 16, 12.5]),
        "use_rslora": randomness.random() < 0.5,
        "use_dora": randomness.random() < 0.5,
        "target_modules": randomness.sample(["q_proj", "k_proj", "o_proj", "up_proj", *ENDS], 3),
    }
    save_adapter(tmp_path, base, seed, **options)
    require_pefts_merge(tmp_path, base)


@pytest.mark.slow
@pytest.mark.parametrize("family", cases(FAMILIES))
def test_each_familys_layers_and_experts_are_found(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    linear, stacks = lora_targets(base)
    save_adapter(tmp_path / "adapter", base, target_modules=linear, target_parameters=stacks or None)
    require_pefts_merge(tmp_path / "adapter", base)


def lora_targets(base):
    """Each linear layer but the head, and each parameter of all experts, that peft can wrap."""
    model = load_base(base)
    # peft refuses these in Mamba, whose kernels read their weights directly. Kimi's tower is renamed and split.
    left_out = ("lm_head", "mamba.out_proj", "mixer.out_proj")
    if model.config.model_type in ("deepseek_v32", "glm_moe_dsa"):
        left_out += ("gate_proj", "up_proj")  # With these, peft cannot load what it has saved.
    if model.config.model_type == "minimax_m3_vl":
        left_out += ("gate_up_proj",)  # It is stored as two layers, so an update to it is refused.
    linear = []
    for name, module in model.named_modules():
        is_in_renamed_tower = model.config.model_type in ("kimi_k25", "minimax_m3_vl") and "language_model" not in name
        if type(module) is torch.nn.Linear and not name.endswith(left_out) and not is_in_renamed_tower:
            linear.append(name)
    return linear, [name for name, value in model.named_parameters() if value.dim() == 3 and ".experts." in name]


def test_a_merge_in_pieces_has_the_same_bytes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_VALUES_AT_ONCE", 10_000)
    save_adapter(tmp_path, model("mistral"), target_modules=[*ENDS, "up_proj"])
    require_pefts_merge(tmp_path, model("mistral"))


def test_factors_in_bf16_are_widened_as_in_peft(adapter, model):
    edit_adapter(adapter, lambda tensors: tensors.update({name: tensors[name].bfloat16() for name in tensors}))
    require_pefts_merge(adapter, model("llama"))


def test_a_tied_head_that_the_base_stores_follows_the_embedding(model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    edit_tensors(base, lambda held: held.update({"lm_head.weight": held["model.embed_tokens.weight"].clone()}))
    save_adapter(tmp_path / "adapter", base, vocabulary=392, trainable_token_indices=[390])
    theirs = merged_by_peft(tmp_path / "adapter", base, 392).state_dict()
    assert differing(all_of(open_model(str(tmp_path / "adapter"))), theirs) == []


def test_an_adapter_of_transformers_4_has_a_module_for_each_expert(adapter, model):
    """peft now rounds such updates before it adds them, so the reference is the sum that it took then."""
    layer = "model.layers.1.block_sparse_moe.experts.2.w3"
    a, b = torch.randn(4, 128), torch.randn(128, 4)
    factors = {f"base_model.model.{layer}.lora_A.weight": a, f"base_model.model.{layer}.lora_B.weight": b}
    save_file(factors, adapter / WEIGHTS)
    set_options(adapter, base_model_name_or_path=str(model("mixtral")), target_modules=["w3"])
    expected = tensors_in(model("mixtral"))
    expected[f"{layer}.weight"] = (expected[f"{layer}.weight"].float() + b @ a * 1.75).bfloat16()
    assert differing(all_of(open_model(str(adapter))), expected) == []


def test_a_quantized_base_is_expanded_and_then_merged(adapter, model, tmp_path):
    release, expansion = save_release(model("llama"), tmp_path, "block_fp8")
    ours = all_of(open_model(str(adapter), base_model=str(release)))
    theirs = merged_by_peft(adapter, expansion).state_dict()
    del theirs["lm_head.weight"]
    assert differing(ours, theirs) == []


@pytest.mark.slow
@pytest.mark.parametrize("saves_the_layers", [True, False])
@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ENDS])
@pytest.mark.parametrize("stays_tied", [False, True])
@torch.no_grad()
def test_an_update_to_a_tied_end_answers_as_it_did_in_training(stays_tied, targets, saves_the_layers, model, tmp_path):
    base = model("llama", dtype=torch.float32)
    saving = {"save_embedding_layers": saves_the_layers}
    save_adapter(tmp_path, base, target_modules=targets, ensure_weight_tying=stays_tied, saving=saving)
    tokens = torch.arange(3, 40)[None]
    trained = peft.PeftModel.from_pretrained(load_base(base), tmp_path)(tokens).logits
    ours = load_whole(open_model(str(tmp_path)), choose_devices("cpu"), trust=False)(tokens).logits
    torch.testing.assert_close(ours, trained, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_trainers_own_keys_are_passed_over_as_in_peft(model, tmp_path):
    save_adapter(tmp_path, model())
    set_options(tmp_path, unsloth_fixed=True, trainer={"name": "ours"})
    require_pefts_merge(tmp_path, model())


def test_every_option_of_peft_is_read_refused_or_known_not_to_matter():
    known = read_conf("adapters")
    assert peft.__version__.startswith(f"{known['newest_peft']}.")
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert options <= {*LoraOptions.model_fields, *known["refused_options"], *known["ignored_options"]}


@pytest.mark.slow
@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
def test_an_older_pefts_update_to_experts_is_refused_even_where_its_shape_fits(version, model, tmp_path):
    save_adapter(tmp_path, model("mixtral"), target_modules=[], target_parameters=["experts.down_proj"])
    set_options(tmp_path, peft_version=version)
    with pytest.raises(RequestError, match="transposed"):
        open_model(str(tmp_path))


@pytest.mark.slow
def test_dora_on_ends_that_stay_tied_is_refused(model, tmp_path):
    save_adapter(tmp_path, model(), target_modules=ENDS, ensure_weight_tying=True, use_dora=True)
    with pytest.raises(RequestError, match="two tied ends"):
        open_model(str(tmp_path))
