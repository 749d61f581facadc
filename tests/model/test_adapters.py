"""An adapter, merged as it is read, against peft's own merge; and each adapter that is refused."""

import json
import random
import shutil

import huggingface_hub
import pytest
import torch
from adapters import differing, load_base, merged_by_peft, require_pefts_merge, save_adapter
from helpers import bytes_in, config_of, edit_json, edit_tensors, tensors_in, text_of
from local_hub import serving
from quantized_sources import save_release
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, save_family

from hyperquant.core.errors import RequestError
from hyperquant.model.identity import checksums, identity
from hyperquant.model.locate import open_model, with_weights
from hyperquant.runtime import merge
from hyperquant.runtime.reader import read_tensors

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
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
    "updated ends, tied": ("llama", {"target_modules": ENDS}),
    "updated ends with one update": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "an updated embedding, not saved": (
        "llama",
        {"target_modules": ["embed_tokens"], "saving": {"save_embedding_layers": False}},
    ),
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
    "updated ends, tied",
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
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.engines) for name in names]


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("plain"), model("llama"))


@pytest.fixture
def adapter(plain, tmp_path):
    """An adapter of the tiny llama, which a test may change."""
    return shutil.copytree(plain, tmp_path / "adapter")


def set_options(adapter, **options):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(options))


def edit_adapter(adapter, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, adapter / WEIGHTS)


def all_of(source):
    return read_tensors(source, source.tensors)


def refusal(*names, **keys):
    with pytest.raises(RequestError) as raised:
        open_model(*map(str, names), **keys)
    return text_of(raised.value.problems)


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(OPTIONS))
def test_the_merge_has_pefts_bytes(case, model, tmp_path):
    model_type, options = OPTIONS[case]
    save_adapter(tmp_path, model(model_type), **options)
    require_pefts_merge(tmp_path, model(model_type), options.get("vocabulary"))


@pytest.mark.engines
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
    linear = []
    for name, module in model.named_modules():
        is_kimis_tower = model.config.model_type == "kimi_k25" and "language_model" not in name
        if type(module) is torch.nn.Linear and not name.endswith(left_out) and not is_kimis_tower:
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


REFUSED_OPTIONS = [
    {"peft_type": "IA3"},
    {"peft_type": None},
    {"task_type": "SEQ_CLS"},
    {"init_lora_weights": "loftq"},
    {"init_lora_weights": "pissa_niter_4"},
    {"init_lora_weights": "corda"},
    {"init_lora_weights": "lora_ga"},
    {"layer_replication": [[0, 2], [1, 2]]},
    {"alora_invocation_tokens": [5]},
    {"use_qalora": True},
    {"megatron_config": {"tensor_model_parallel_size": 2}},
    {"an_option_of_next_year": 1},
    {"r": 0},
    {"r": "many"},
    {"lora_alpha": float("nan")},
    {"rank_pattern": {"(": 2}},
    {"target_modules": "*_proj"},
    {"use_dora": True},
]


@pytest.mark.parametrize("option", REFUSED_OPTIONS, ids=str)
def test_other_options_are_refused_by_name(option, adapter):
    set_options(adapter, **option)
    assert next(iter(option)) in refusal(adapter)


def test_an_unknown_option_that_is_off_and_a_byte_order_mark_do_no_harm(adapter):
    expected = open_model(str(adapter)).merge.changes
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_bytes(json.dumps(config | {"a_new_option": None}).encode("utf-8-sig"))
    assert open_model(str(adapter)).merge.changes == expected


def added(tensors):
    return lambda held: held.update(tensors)


MISPLACED = {
    "no such layer": (added({f"{Q}x.lora_A.weight": torch.ones(4, 128)}), "q_projx.lora_A", "no place"),
    "a value head": (added({"base_model.model.v_head.weight": torch.ones(1, 128)}), "v_head", "no place"),
    "another method's": (added({f"{Q}.lora_E": torch.ones(4, 1)}), "lora_E", "no place"),
    "one factor": (lambda held: held.pop(f"{Q}.lora_B.weight"), "q_proj.lora_A", "other factor"),
    "another width": (added({f"{Q}.lora_A.weight": torch.ones(4, 64)}), "q_proj.lora_A", "recipe.base_model"),
    "another rank": (added({f"{Q}.lora_A.weight": torch.ones(8, 128)}), "q_proj.lora_A", "rank_pattern"),
    "a convolution's": (added({f"{Q}.lora_A.weight": torch.ones(4, 128, 3)}), "q_proj.lora_A", "shape"),
    "integers": (added({f"{Q}.lora_A.weight": torch.ones(4, 128).char()}), "q_proj.lora_", "FP32"),
    "a bias with none": (added({f"{Q}.lora_B.bias": torch.ones(128)}), "lora_B.bias", "lora_bias"),
    "a stray magnitude": (added({f"{Q}.lora_magnitude_vector": torch.ones(128)}), "q_proj", "use_dora"),
    "a saved norm's shape": (added({"base_model.model.model.norm.weight": torch.ones(64)}), "norm", "shape"),
    "nothing": (dict.clear, "adapter", "no tensors"),
}


@pytest.mark.parametrize("case", MISPLACED)
def test_a_tensor_without_a_place_is_refused_by_name(case, adapter):
    change, name, reason = MISPLACED[case]
    edit_adapter(adapter, change)
    said = refusal(adapter)
    assert name in said
    assert reason in said


@pytest.mark.parametrize(
    "option",
    [{"target_modules": ["v_proj", "down_proj"]}, {"layers_to_transform": [1]}, {"exclude_modules": ".*q_proj"}],
)
def test_tensors_that_peft_would_not_load_are_refused(option, adapter):
    set_options(adapter, **option)
    assert "does not target" in refusal(adapter)


def test_an_embedding_that_grew_without_its_head_is_refused(adapter, model):
    edit_adapter(adapter, added({"base_model.model.model.embed_tokens.weight": torch.ones(392, 128)}))
    assert "392 rows, but the head has 384" in refusal(adapter, base_model=str(model("mistral")))


class _Code:
    def __reduce__(self):
        return (open, ("was-run", "w"))


@pytest.mark.parametrize("content", [{"a": _Code()}, [torch.ones(2)], {"a": 1}, None])
def test_a_pickle_of_anything_but_tensors_is_refused_and_not_run(content, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (adapter / WEIGHTS).unlink()
    torch.save(content, adapter / "adapter_model.bin")
    if content is None:
        (adapter / "adapter_model.bin").write_bytes(b"cut short")
    assert "adapter_model.bin: It is damaged" in refusal(adapter)
    assert not (tmp_path / "was-run").exists()


def test_damaged_or_missing_weights_are_named(adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert f"{WEIGHTS}: It is damaged" in refusal(adapter)
    (adapter / WEIGHTS).unlink()
    assert f"no {WEIGHTS}" in refusal(adapter)


def test_a_base_that_is_not_here_can_be_named(adapter, model):
    expected = all_of(open_model(str(adapter)))
    commit = "0123456789" * 4
    advice = {
        "/mnt/training/base": "recipe.base_model=FOLDER",
        None: "recipe.base_model=FOLDER",
        f"/cache/models--team--llama-1b/snapshots/{commit}": f"=team/llama-1b recipe.base_revision={commit}",
    }
    for name, fix in advice.items():
        set_options(adapter, base_model_name_or_path=name)
        assert fix in refusal(adapter)
        assert differing(all_of(open_model(str(adapter), base_model=str(model("llama")))), expected) == []


def test_a_base_that_cannot_serve_is_refused(adapter, plain, model, tmp_path):
    assert "is an adapter too" in refusal(adapter, base_model=str(plain))
    assert "recipe.base_model=null" in refusal(model("llama"), base_model=str(model("llama")))
    in_4_bits = shutil.copytree(model("llama"), tmp_path / "base")
    declared = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    edit_json(in_4_bits / "config.json", added(declared))
    set_options(adapter, base_model_name_or_path=str(in_4_bits))
    assert "16-bit model that it was made from, with recipe.base_model=" in refusal(adapter)


def test_the_identity_covers_adapter_and_base_and_no_path(adapter, plain, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")

    def marks():
        source = open_model(str(adapter), base_model=str(base))
        return identity(source), str(checksums(source))

    seen = [marks()]
    assert seen[0][0] == identity(open_model(str(plain))) != identity(open_model(str(base)))
    set_options(adapter, lora_alpha=3)
    seen.append(marks())
    edit_adapter(adapter, lambda held: held[f"{Q}.lora_A.weight"].add_(1))
    seen.append(marks())
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    seen.append(marks())
    edit_tensors(base, lambda held: held["model.norm.weight"].add_(1))
    seen.append(marks())
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [5, 5]


@pytest.mark.parametrize(
    ("own", "gone"),
    [
        ({}, []),
        ({"chat_template.jinja": "new", "generation_config.json": "{}"}, ["chat_template.json"]),
        ({"tokenizer.json": "{}"}, ["tokenizer.model", "merges.txt"]),
        ({"tokenizer_config.json": "{}"}, []),
        ({"tokenizer_config.json": '{"chat_template": "new"}'}, ["chat_template.jinja", "chat_template.json"]),
    ],
)
def test_the_adapters_files_replace_the_bases(own, gone, adapter, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    for file in ("tokenizer.model", "merges.txt", "chat_template.json", "README.md"):
        (base / file).write_text("old")
    for file, content in (own | {"LICENSE": "Its own terms."}).items():
        (adapter / file).write_text(content)
    source = open_model(str(adapter), base_model=str(base))

    expected = bytes_in(base) | {file: content.encode() for file, content in own.items()}
    expected["terms-adapter-LICENSE"] = b"Its own terms."
    for file in ("model.safetensors", "config.json", *gone):
        del expected[file]
    in_one_folder = bytes_in(source.path("."))
    assert json.loads(in_one_folder.pop("config.json")) == config_of(base)
    assert in_one_folder == expected


@pytest.fixture
def hub(monkeypatch, tmp_path, model):
    with serving(monkeypatch, tmp_path) as hub:
        hub.first = hub.publish("team/base", bytes_in(model("llama")), branch="first")
        hub.publish("team/base", bytes_in(model("llama", seed=1)))
        yield hub


@pytest.mark.slow
@pytest.mark.parametrize("is_pickled", [False, True])
def test_an_adapter_and_its_base_come_from_the_hub(is_pickled, hub, adapter):
    expected = all_of(open_model(str(adapter)))
    set_options(adapter, base_model_name_or_path="team/base", revision="first")
    (adapter / "chat_template.jinja").write_text("Its own.")
    if is_pickled:
        torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
        (adapter / WEIGHTS).unlink()
    commit = hub.publish("team/lora", bytes_in(adapter))

    planned = open_model("team/lora")
    assert not list(adapter.parent.glob("hub/**/*.safetensors"))
    assert [part.revision for part in planned.parts] == [commit, hub.first]
    assert identity(open_model("team/lora", base_revision="main")) != identity(planned)
    fetched = with_weights(planned)
    assert identity(fetched) == identity(planned)

    hub.fail("reset")
    hub.requests.clear()
    pinned = open_model("team/lora", commit, "team/base", hub.first)
    assert hub.requests == []
    for source in (fetched, pinned):
        assert differing(all_of(source), expected) == []
        assert source.path("chat_template.jinja").read_text() == "Its own."


def test_a_local_adapters_checksums_need_no_download_of_its_base(hub, adapter):
    planned = open_model(str(adapter), base_model="team/base")
    assert checksums(planned) != checksums(open_model(str(adapter), base_model="team/base", base_revision="first"))
    assert planned.folder is None
    assert checksums(planned) == checksums(with_weights(planned))


def test_the_part_of_an_adapter_that_peft_downloads_is_not_taken_for_the_whole(hub, adapter):
    (adapter / "chat_template.jinja").write_text("Its own.")
    commit = hub.publish("team/lora", bytes_in(adapter))
    for file in ("adapter_config.json", WEIGHTS):
        huggingface_hub.hf_hub_download("team/lora", file, revision=commit)
    open_model("team/lora", commit)
    assert with_weights(open_model("team/lora", commit)).path("chat_template.jinja").read_text() == "Its own."
