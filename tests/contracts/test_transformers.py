"""What hyperquant relies on in transformers beyond its public interface. Each docstring names the file that does."""

import inspect
import json
import re

import pytest
import tiny
import torch
import transformers

pytestmark = pytest.mark.slow


def build(model_type, **changes):
    torch.manual_seed(0)
    settings = tiny.SHAPE | tiny.EXPERTS | {"num_hidden_layers": 1} | changes
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))


def test_the_loader_keeps_in_fp32_what_the_strict_patterns_find(model, monkeypatch):
    """runtime/skeleton.py"""
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["input_layernorm"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model(), dtype=torch.bfloat16)
    (pattern,) = loaded._keep_in_fp32_modules_strict
    for name, parameter in loaded.named_parameters():
        assert (parameter.dtype == torch.float32) == bool(re.search(pattern, name))


@pytest.mark.parametrize(
    ("stored", "target"),
    [
        ("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        ("block_sparse_moe.experts.2.w1.weight", "mlp.experts.gate_up_proj"),
        ("block_sparse_moe.experts.2.w2.weight", "mlp.experts.down_proj"),
        ("self_attn.q_proj.weight", "self_attn.q_proj.weight"),
    ],
)
def test_the_loaders_renaming_tells_where_a_stored_tensor_goes(stored, target):
    """runtime/skeleton.py"""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mixtral = build("mixtral")
    mapping = get_model_conversion_mapping(mixtral)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    known = mixtral.state_dict()
    found, _ = rename_source_key(f"model.layers.0.{stored}", renamings, converters, mixtral.base_model_prefix, known)
    assert found == f"model.layers.0.{target}"
    assert found in known


@pytest.mark.parametrize(("model_type", "is_transposed"), [("mixtral", False), ("gpt_oss", True)])
def test_stacked_experts_are_two_products_around_apply_gate(model_type, is_transposed):
    """runtime/experts.py, whose defaults would hide a new name."""
    experts = build(model_type, intermediate_size=64).model.layers[0].mlp.experts
    assert experts.is_transposed == is_transposed
    gate_up, down = experts.gate_up_proj[2], experts.down_proj[2]
    if not is_transposed:
        gate_up, down = gate_up.T, down.T
    hidden = torch.randn(1, 128)
    expected = 0.5 * experts._apply_gate(hidden @ gate_up) @ down
    torch.testing.assert_close(experts(hidden, torch.tensor([[2]]), torch.tensor([[0.5]])), expected)


def test_eager_experts_go_through_the_linear_function(model, monkeypatch):
    """runtime/sampling.py asks for them, so that the product in runtime/cpu_products.py is used."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model("mixtral"), experts_implementation="eager")
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight: x.new_zeros(len(x), len(weight)))
    hidden = torch.ones(1, 128, dtype=loaded.dtype)
    assert not loaded.model.layers[0].mlp.experts(hidden, torch.tensor([[2]]), torch.ones(1, 1)).any()


def test_mistral_common_is_preferred_unless_mistral_format_is_false(tmp_path, monkeypatch):
    """runtime/loading.py"""
    from transformers.integrations.mistral import tokenizer

    monkeypatch.setattr(tokenizer, "is_mistral_common_available", lambda: True)
    (tmp_path / "tekken.json").write_text("{}")
    (tmp_path / "tokenizer.json").write_text("{}")
    assert tokenizer.resolve_mistral_format(tmp_path)[0]
    assert not tokenizer.resolve_mistral_format(tmp_path, mistral_format=False)[0]
    # AutoTokenizer ignores a keyword that it does not know.
    assert '"mistral_format"' in inspect.getsource(transformers.AutoTokenizer.from_pretrained)


def test_saving_adds_these_bookkeeping_keys(model, tmp_path):
    """formats/kept_files.py"""
    transformers.AutoTokenizer.from_pretrained(model()).save_pretrained(tmp_path)
    assert {"is_local", "local_files_only"} <= json.loads((tmp_path / "tokenizer_config.json").read_text()).keys()
    assert "_from_model_config" in json.loads((model() / "generation_config.json").read_text())
    config = json.loads(transformers.AutoConfig.from_pretrained(model()).to_json_string(False))
    assert {"_name_or_path", "transformers_version"} <= config.keys()


def test_the_loader_keeps_more_in_fp32_for_an_fp16_model_alone(model, monkeypatch):
    """runtime/skeleton.py"""
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", ["input_layernorm"])
    for dtype, expected in ((torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model(), dtype=dtype)
        assert list(loaded._keep_in_fp32_modules) == ["input_layernorm"]
        assert loaded.model.layers[0].input_layernorm.weight.dtype == expected


def test_the_loader_does_not_miss_what_the_model_says_may_be_missing(model, monkeypatch):
    """runtime/skeleton.py"""
    source = model(attention_bias=False)
    for patterns, count in ((None, 8), ([r"_proj\.bias"], 0)):
        monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_missing", patterns)
        _, found = transformers.LlamaForCausalLM.from_pretrained(source, attention_bias=True, output_loading_info=True)
        assert len(found["missing_keys"]) == count


def test_a_model_lists_the_tensors_that_it_expects_and_does_not_load():
    patterns = transformers.Qwen3NextForCausalLM._keys_to_ignore_on_load_unexpected
    assert any("mtp" in pattern for pattern in patterns)


def test_attention_looks_its_function_up_at_each_call_by_the_configs_name(model):
    """runtime/attention_taps.py"""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model())
    name, seen = loaded.config._attn_implementation, []
    attend = ALL_ATTENTION_FUNCTIONS[name]
    ALL_ATTENTION_FUNCTIONS[name] = lambda module, *args, **more: seen.append(module) or attend(module, *args, **more)
    try:
        loaded(torch.tensor([[2, 3]]))
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
    assert seen == [block.self_attn for block in loaded.model.layers]
    assert ALL_ATTENTION_FUNCTIONS[name] is attend
