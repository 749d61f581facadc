"""Exports that the engine would not load are refused before anything runs."""

import pytest
from helpers import text_of


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("llama", ["recipe.exclude_layers=[*k_proj]"], "fuses q, k and v"),
        ("llama", ["recipe.layers={*1.mlp.up_proj:int8}"], "fuses gate and up"),
        ("granitemoe", ["recipe.exclude_layers=[*experts.2*]"], "fuses a block's experts"),
        ("llama", ["recipe.layers={lm_head:fp8}"], "cannot load a quantized head"),
        ("granitemoe", ["recipe.layers={*router*:fp8}"], "cannot load a quantized router"),
        (
            "llama",
            ["recipe.scheme=int4_wo_128", "tp=2"],
            "64 a shard at tp=2, does not divide by 128. Use int4_wo_32",
        ),
        ("llama", ["tp=3"], "4 attention heads cannot be shared among 3"),
        ("llama", ["recipe.kv_cache=null", "recipe.attention=fp8"], "needs an FP8 KV cache"),
        ("llama", ["recipe.attention=fp8", "recipe.layers={*0.self_attn:int8}"], "every q projection has the same"),
        ("llama", ["recipe.scheme=ptpc_int8", "gpu=t4"], "FP8 KV cache is unsupported on t4"),
        ("gpt_neox", ["recipe.template.kv_layers=[*query_key_value]"], "does not read KV-cache scales on query_key"),
        (
            "granitemoehybrid",
            ["engine=sglang", "recipe.template.kv_layers=[*k_proj]"],
            "SGLang does not read KV-cache scales",
        ),
        ("mixtral", ["engine=transformers", "allow_emulated=true"], "fp8 for experts is unsupported"),
    ],
)
@pytest.mark.slow
def test_what_the_engine_would_not_load_is_refused(model_type, words, reason, verdict):
    assert reason in text_of(verdict(*words, model_type=model_type).refusals)


def test_a_group_must_divide_the_layer(verdict):
    found = verdict("recipe.scheme=uint4_wo_128", intermediate_size=192)
    assert "input width 192 does not divide by 128" in text_of(found.refusals)


@pytest.mark.parametrize(
    ("width", "tp", "fix"),
    [
        (192, 1, "Use uint4_wo_32, or exclude '*down_proj'."),
        (208, 1, "Exclude '*down_proj'."),
        (208, 2, "Choose another tp, or exclude '*down_proj'."),
    ],
)
def test_another_group_size_is_advised_only_if_one_fits(width, tp, fix, verdict):
    found = verdict("recipe.scheme=uint4_wo_128", f"tp={tp}", intermediate_size=width)
    assert [problem.fix for problem in found.refusals if f"input width {width}" in problem.message] == [fix]


@pytest.mark.parametrize(("kv_heads", "is_refused"), [(1, False), (3, True), (6, False)])
def test_kv_heads_must_be_shared_out_or_copied_evenly(kv_heads, is_refused, verdict):
    found = verdict("tp=2", hidden_size=96, num_attention_heads=6, num_key_value_heads=kv_heads)
    assert (f"{kv_heads} KV heads cannot be shared among 2" in text_of(found.refusals)) == is_refused
