"""The widths, GPUs, engines and algorithms that fp8_block and mxfp8 take."""

import pytest
from helpers import text_of

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.family import function_in
from hyperquant.model.folder import read_folder
from hyperquant.model.layer import Layer, LayerFunction
from hyperquant.planning.rules import misfit

NO_KV = "recipe.kv_cache=null"
BLOCKS = ("recipe.scheme=fp8_block", NO_KV)


@pytest.mark.parametrize(
    ("function", "rows", "columns", "tp", "reason"),
    [
        (LayerFunction("mlp", "down"), 576, 256, 2, None),
        (LayerFunction("mlp", "down"), 576, 384, 2, "input width 384, which is 192 a shard"),
        (LayerFunction("mlp", "down"), 128, 576, 1, "input width 576"),
        (LayerFunction("mlp", "up"), 192, 128, 1, None),
        (LayerFunction("mlp", "up"), 384, 128, 2, "output width 384, which is 192 a shard"),
        (LayerFunction("mlp", "gate", fused=("gate", "up")), 192, 128, 1, "output width 192"),
        (LayerFunction("mlp", "gate_up"), 384, 128, 1, "gate width 192"),
        (LayerFunction("mlp", "gate_up"), 512, 128, 2, None),
        (LayerFunction("attention", "kv_a", fused=("q_a", "kv_a")), 576, 128, 4, None),
        (LayerFunction("attention", "q_a", fused=("q_a", "kv_a")), 192, 128, 1, "output width 192"),
        (LayerFunction("attention", "q_a", fused=("q_a", "kv_a")), 128, 128, 4, None),
        # The model has four heads, and two for keys and values.
        (LayerFunction("attention", "k"), 128, 128, 1, None),
        (LayerFunction("attention", "k"), 128, 128, 2, "output width 128, which is 64 a shard"),
        (LayerFunction("attention", "v"), 256, 128, 4, None),
        (LayerFunction("attention", "qkv"), 256, 128, 1, "k width 64"),
        (LayerFunction("attention", "qkv"), 1024, 128, 4, None),
    ],
)
def test_only_a_last_block_that_is_neither_cut_nor_joined_may_be_short(function, rows, columns, tp, reason, model):
    layer = Layer("layer", "layer.weight", rows, columns, function)
    found = misfit(read_folder(model("llama")), layer, "fp8_block", tp)
    if reason is None:
        assert found is None
    else:
        assert reason in found


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        (
            "llama",
            [*BLOCKS, "recipe.exclude_layers=[mlp]"],
            "width 64 does not divide by 128. Use ptpc_fp8, or exclude",
        ),
        ("qwen3_moe", [*BLOCKS, "recipe.exclude_layers=[*self_attn]"], "gate_proj and 15 more: the output width 64"),
        ("granitemoehybrid", [*BLOCKS, "recipe.layers={mixer:fp8_block}"], "the Mamba B width 16"),
        ("llama", ["recipe.layers={*self_attn:fp8_block}"], "fp8_block does not fit"),
        ("llama", ["recipe.scheme=mxfp8", "engine=sglang"], "loader for llama drops the scales of mxfp8"),
        ("mistral", ["recipe.layers={*mlp:fp8_block}", "engine=sglang"], "drops the scales of fp8_block"),
        ("qwen2", ["recipe.scheme=mxfp8", "engine=sglang", "gpu=mi300x"], "only by being quantized again"),
        ("qwen2", ["recipe.scheme=mxfp8", "engine=transformers"], "cannot decode FP8 in groups"),
        ("qwen2", ["recipe.scheme=mxfp8", "gpu=mi300x"], "mxfp8 is emulated on mi300x"),
        ("qwen2", ["recipe.layers={*mlp:fp8_block}", "gpu=a100"], "fp8_block is unsupported on a100"),
    ],
)
@pytest.mark.slow
def test_what_the_engine_would_not_load_is_refused(model_type, words, reason, verdict):
    assert reason in text_of(verdict(*words, model_type=model_type).refusals)


@pytest.mark.parametrize(("heads", "reason"), [(2, None), (4, "the head width 64 does not divide by 128")])
def test_where_q_k_and_v_alternate_each_head_must_hold_whole_blocks(heads, reason):
    model = Checkpoint("neox", {"model_type": "gpt_neox", "num_attention_heads": heads}, {}, ())
    layer = Layer("layer", "layer.weight", 768, 256, function_in(model.family.parts, "attention.query_key_value"))
    assert misfit(model, layer, "fp8_block", 1) == reason


def test_a_group_of_mxfp8_must_divide_a_shard(verdict):
    assert verdict("recipe.scheme=mxfp8", "tp=2", intermediate_size=192).reasons == []
    found = verdict("recipe.scheme=mxfp8", "tp=4", intermediate_size=192)
    assert "48 a shard at tp=4, does not divide by 32" in text_of(found.refusals)


def test_a_short_block_loads_in_vllm_but_not_in_transformers(verdict):
    words = ["recipe.layers={*down_proj:fp8_block}", "allow_emulated=true"]
    assert verdict(*words, hidden_size=192).reasons == []
    assert "last block is short" in text_of(verdict(*words, "engine=transformers", hidden_size=192).refusals)


@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize("algorithm", ["awq", "autosmoothquant", "gptaq", "qronos"])
def test_the_algorithms_that_round_with_quark_are_refused(algorithm, scheme, verdict):
    found = text_of(verdict(f"recipe.layers={{*mlp:{scheme}}}", f"recipe.algorithm={algorithm}").mistakes)
    assert f"{algorithm} cannot round to {scheme}" in found
    assert "Use rotation, smoothquant, balance, gradient_balance, online_rotation, clip, gptq, two_sided" in found


def test_stopped_work_is_not_taken_up_for_an_engine_that_names_its_scales_otherwise(verdict):
    def keys(*words):
        engines = ("vllm", "sglang")
        return {verdict(*words, f"engine={engine}", model_type="qwen2").plan.weights_key for engine in engines}

    assert len(keys("recipe.layers={*mlp:fp8_block}")) == 2
    assert len(keys("recipe.scheme=mxfp8")) == 2
    assert len(keys("recipe.kv_cache=null")) == 1


def test_the_table_of_schemes_lists_both(plan, model):
    options = {option["scheme"]: option for option in plan("gpu=mi355x", f"model={model('llama')}")["options"]}
    assert (options["mxfp8"]["support"], options["mxfp8"]["obstacle"]) == ("native", None)
    # Its attention is too narrow for blocks, and stays in 16 bits.
    assert options["fp8_block"]["obstacle"] is None
    assert options["ptpc_fp8"]["export_bytes"] < options["mxfp8"]["export_bytes"] < options["fp8_block"]["export_bytes"]
