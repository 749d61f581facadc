"""A source is read as its engine reads it: its config's own keys, its tokenizer, and what kind of model it is."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from family_runs import assert_same_logits, load_in_transformers, streamed, transformers_logits, verdict_on
from helpers import edit_json, edit_tensors, text_of
from released_keys import RELEASED, save_as_released
from tiny_families import FAMILIES, save_family
from tokenizers import Tokenizer, normalizers
from transformers.models.auto import modeling_auto

import hyperquant
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.architecture import _classes
from hyperquant.model.folder import read_folder
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole, read_tokenizer

pytestmark = pytest.mark.slow
FAILS_TO_IMPORT = "from transformers.utils import a_name_that_was_removed"
OWN_TOKENIZER = """
from transformers import PreTrainedTokenizer


class Bytes(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {chr(byte): byte for byte in range(256)}

    def _tokenize(self, text):
        return [chr(byte) for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, number):
        return chr(number % 256)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")
"""


@pytest.fixture
def source(model):
    return Path(shutil.copytree(model(), "source")).resolve()


def set_keys(file, **keys):
    edit_json(file, lambda settings: settings.update(keys))


def run(folder, *words, recipe="fp8"):
    small = [f"recipe.{part}.{key}" for part in ("calibration", "evaluation") for key in ("samples=4", "seq_len=64")]
    return hyperquant.run(recipe, "mi355x", model=folder, overrides=[*small, *words])


def assert_both_refuse(folder, words, *overrides):
    assert words in text_of(hyperquant.plan("fp8", "mi355x", model=folder, overrides=overrides).reasons)
    with pytest.raises(hyperquant.RequestError, match=words):
        run(folder, *overrides)
    assert not Path("outputs").exists()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_under_its_releases_keys_gives_transformers_logits(name, tmp_path):
    assert RELEASED.keys() == FAMILIES.keys()
    folder = save_as_released(tmp_path / name, name)
    assert verdict_on(folder).reasons == []
    assert_same_logits(streamed(folder)[0], transformers_logits(folder))


def test_minimax_rotates_only_rotary_dim_of_each_head(tmp_path):
    released = save_as_released(tmp_path / "released", "minimax_m2")
    half = save_as_released(tmp_path / "half", "minimax_m2", rotary_dim=..., partial_rotary_factor=0.5)
    whole = save_as_released(tmp_path / "whole", "minimax_m2", rotary_dim=...)
    assert_same_logits(streamed(released)[0], transformers_logits(half))
    assert (transformers_logits(whole) - transformers_logits(half)).abs().max() > 0.1


@pytest.mark.parametrize("trust", ["true", "false"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_known_family_runs_transformers_class_and_never_its_own(model_type, trust, tmp_path):
    folder = save_as_released(tmp_path / "source", "deepseek_v3")
    expected = transformers_logits(folder)
    set_keys(folder / "config.json", model_type=model_type)
    for module in ("configuration_deepseek.py", "modeling_deepseek.py"):
        (folder / module).write_text(FAILS_TO_IMPORT)
    assert_same_logits(streamed(folder)[0], expected)
    result = run(folder, f"trust_remote_code={trust}")
    assert 0 < result.fidelity.kl < 0.1
    assert (Path(result.model_path) / "modeling_deepseek.py").exists()


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k25"])
def test_a_model_runs_as_transformers_saves_it(name, tmp_path):
    folder = save_family(tmp_path / "released", name, torch.float32)
    load_in_transformers(folder).save_pretrained(tmp_path / "saved")
    tiny.make_tokenizer().save_pretrained(tmp_path / "saved")
    assert_same_logits(streamed(tmp_path / "saved", "balance")[0], transformers_logits(folder))
    assert 0 < run(tmp_path / "saved", recipe="ptpc_fp8").fidelity.kl < 0.05


@pytest.mark.parametrize(
    "tokenizer_class", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer"]
)
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(tokenizer_class, source):
    set_keys(source / "tokenizer_config.json", tokenizer_class=tokenizer_class, legacy=True, unk_token=None)
    text = "the old  mill grinds 1234 stones,\n\tby the river"
    tokenizer = read_tokenizer(read_folder(source), trust=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert ids == Tokenizer.from_file(str(source / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("own_text", [False, True])
def test_a_text_that_does_not_survive_the_round_trip_is_refused(own_text, source, text):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "")
    tokenizer.save(str(source / "tokenizer.json"))
    with pytest.raises(hyperquant.RequestError, match="does not give back"):
        run(source, *(text if own_text else ()))


def test_a_vocabulary_that_only_its_own_code_reads_needs_trust_and_is_served_with_it(tmp_path):
    folder = save_family(tmp_path / "source", "kimi_k25")
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    (folder / "tokenization_kimi.py").write_text(OWN_TOKENIZER)
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.Bytes", None]}, "tokenizer_class": "Bytes"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_both_refuse(folder, "needs its own Python code")
    assert read_tokenizer(read_folder(folder), trust=True).encode("ab", add_special_tokens=False) == [97, 98]
    result = run(folder, "trust_remote_code=true")
    assert "--trust-remote-code" in result.serve_command
    assert (Path(result.model_path) / "tokenization_kimi.py").exists()


def test_a_template_that_only_the_processor_has_is_used(source):
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    assert read_tokenizer(read_folder(source), trust=False).chat_template == tiny.CHAT_TEMPLATE


def test_the_outer_config_says_whether_the_head_is_tied(tmp_path):
    folder = save_family(tmp_path / "source", "qwen3_vl")
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight", None))
    set_keys(folder / "config.json", tie_word_embeddings=True)
    edit_json(folder / "config.json", lambda config: config["text_config"].update(tie_word_embeddings=False))
    assert run(folder).status == "done"


@pytest.mark.parametrize(("model_type", "table"), [("opt", "embed_tokens"), ("gpt_bigcode", "wte")])
def test_a_table_of_positions_is_never_taken_for_the_embedding(model_type, table, model):
    folder = model(model_type, max_position_embeddings=1024, ffn_dim=256, word_embed_proj_dim=128)
    assert anatomy_of(read_folder(folder)).embedding.endswith(f".{table}.weight")


def as_reward_model(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"score.weight": torch.ones(1, 128)}))
    set_keys(folder / "config.json", architectures=["LlamaForSequenceClassification"])


def with_a_value_head(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"v_head.summary.weight": torch.ones(1, 128)}))


def as_embedding_model(folder):
    (folder / "modules.json").write_text("[]")


def as_bare_model(folder):
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)


def as_audio_model(folder):
    set_keys(folder / "config.json", model_type="qwen2_audio", architectures=["Qwen2AudioForConditionalGeneration"])


def of_unknown_type(folder):
    set_keys(folder / "config.json", model_type="next_years", architectures=["NextYearsForCausalLM"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (as_reward_model, "score.weight"),
        (with_a_value_head, "v_head.summary.weight"),
        (as_embedding_model, "embedding model"),
        (as_bare_model, "LlamaModel"),
        (as_audio_model, "qwen2_audio"),
        (of_unknown_type, "next_years"),
    ],
)
def test_a_model_that_cannot_be_run_as_a_writer_of_text_is_refused_by_name(change, named, source):
    change(source)
    assert_both_refuse(source, named)


def test_the_plan_knows_the_same_model_types_as_transformers():
    for task in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        assert _classes(task) == set(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))


def test_a_vision_model_with_no_processor_is_served_for_text_and_the_plan_says_why(tmp_path):
    folder = save_family(tmp_path / "source", "mistral3")
    assert "--language-model-only" not in run(folder).serve_command
    (folder / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in " ".join(hyperquant.plan("fp8", "mi355x", model=folder).warnings)
    assert "--language-model-only" in run(folder).serve_command


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "LICENSE"])
def test_a_link_to_a_lost_file_is_refused(file, source):
    (source / file).unlink()
    (source / file).symlink_to("../blobs/gone")
    assert_both_refuse(source, file)


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_hidden_layers", 10**9), ("num_hidden_layers", "4"), ("vocab_size", [384]), ("text_config", "llama")],
)
def test_a_config_with_an_impossible_value_is_refused(key, value, source):
    set_keys(source / "config.json", **{key: value})
    assert_both_refuse(source, key)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_small_floats_in_an_fp16_model_are_refused_for_transformers(scheme, model):
    words = ["engine=transformers", "recipe.export.format=compressed-tensors", "allow_emulated=true"]
    words += [f"recipe.scheme={scheme}", "recipe.kv_cache=null"]
    assert hyperquant.plan("fp8", "mi355x", model=model(), overrides=words).supported
    assert_both_refuse(model(dtype=torch.float16), "FP16", *words)


def test_a_whole_source_takes_no_kernels_from_the_hub(model):
    assert not load_whole(read_folder(model()), choose_devices("cpu"), trust=False).use_kernels
