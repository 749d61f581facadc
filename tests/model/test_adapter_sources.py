"""How an adapter finds its base and its files, what tells it from another, and each one that is refused."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from adapters import (
    WEIGHTS,
    all_of,
    differing,
    edit_adapter,
    set_options,
)
from helpers import bytes_in, config_of, edit_json, edit_tensors, text_of
from local_hub import serving
from safetensors.torch import load_file

from hyperquant.core.errors import RequestError
from hyperquant.model.identity import checksums, identity
from hyperquant.model.locate import open_model, with_weights
from hyperquant.model.soundness import files_left_out

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def refusal(*names, **keys):
    with pytest.raises(RequestError) as raised:
        open_model(*map(str, names), **keys)
    return text_of(raised.value.problems)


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
    {"an_option_of_next_year": 1, "peft_version": "0.99.0"},
    {"r": 0},
    {"r": "many"},
    {"lora_alpha": float("nan")},
    {"rank_pattern": {"(": 2}},
    {"target_modules": "*_proj"},
    {"use_dora": True},
    {"modules_to_save": ["lm_head"]},
    {"trainable_token_indices": [4]},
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


def test_a_base_that_cannot_serve_is_refused(adapter, plain_adapter, model, tmp_path):
    assert "is an adapter too" in refusal(adapter, base_model=str(plain_adapter))
    assert "recipe.base_model=null" in refusal(model("llama"), base_model=str(model("llama")))
    in_4_bits = shutil.copytree(model("llama"), tmp_path / "base")
    declared = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    edit_json(in_4_bits / "config.json", added(declared))
    set_options(adapter, base_model_name_or_path=str(in_4_bits))
    assert "16-bit model that it was made from, with recipe.base_model=" in refusal(adapter)


def test_the_identity_covers_adapter_and_base_and_no_path(adapter, plain_adapter, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")

    def marks():
        source = open_model(str(adapter), base_model=str(base))
        return identity(source), str(checksums(source))

    seen = [marks()]
    assert seen[0][0] == identity(open_model(str(plain_adapter))) != identity(open_model(str(base)))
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
    for file, content in (own | {"LICENSE": "Its own terms.", "README.md": "Its own card."}).items():
        (adapter / file).write_text(content)
    source = open_model(str(adapter), base_model=str(base))

    expected = bytes_in(base) | {file: content.encode() for file, content in own.items()}
    expected["terms-adapter-LICENSE"] = b"Its own terms."
    expected["terms-adapter-README.md"] = b"Its own card."
    for file in ("model.safetensors", "config.json", *gone):
        del expected[file]
    in_one_folder = bytes_in(source.path("."))
    assert json.loads(in_one_folder.pop("config.json")) == config_of(base)
    assert in_one_folder == expected
    assert not {"README.md", "LICENSE"} & set(files_left_out(source))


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
