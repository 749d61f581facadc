"""The export's size and whether it fits the GPU, from headers alone."""

import json
from dataclasses import replace

import pytest
from frontier import DEEPSEEK_V3
from helpers import pairs
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.config import catalog
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.model.from_config import from_config, stand_in
from hyperquant.planning.fit import estimate_fit, kv_cache_of


def with_config(checkpoint, **changes):
    return replace(checkpoint, config=checkpoint.config | changes)


@pytest.mark.parametrize(
    ("model_type", "words"),
    pairs(
        ["llama", "granitemoe", "granitemoehybrid", "mixtral"],
        [[], ["recipe.scheme=mxfp4"], ["recipe.scheme=int4_wo_32", "recipe.algorithm=[rotation,gptq]"]],
    ),
)
def test_the_size_is_within_one_percent(model_type, words, plan, quantized, model):
    predicted = plan("recipe=fp8", "gpu=mi355x", f"model={model(model_type)}", *words)["size"]["export_bytes"]
    assert predicted == pytest.approx(quantized(model_type, *words).size.export_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "tp", "values"),
    [
        ({}, 1, 2 * 2 * 2 * 32 * 1000),
        ({}, 2, 2 * 2 * 32 * 1000),
        ({}, 4, 2 * 2 * 32 * 1000),
        ({"sliding_window": 100}, 1, 2 * 2 * 2 * 32 * 100),
        ({"sliding_window": 100, "use_sliding_window": False}, 1, 2 * 2 * 2 * 32 * 1000),
        ({"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}, 1, 2 * 2 * 32 * 1100),
        ({"sliding_window": 100, "model_type": "gemma2"}, 1, 2 * 2 * 32 * 1100),
    ],
)
def test_the_kv_cache_of_each_kind_of_attention(changes, tp, values, model):
    source = with_config(read_folder(model()), **changes)
    assert kv_cache_of(source, anatomy_of(source), tp, in_fp8=False).bytes_at(1000) == 2 * values
    assert kv_cache_of(source, anatomy_of(source), tp, in_fp8=True).bytes_at(1000) == values


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_every_gpu_holds_a_latent_cache_whole(tp):
    source = from_config("v3", DEEPSEEK_V3)
    assert kv_cache_of(source, anatomy_of(source), tp, in_fp8=False).bytes_at(1000) == 61 * (512 + 64) * 2 * 1000


def test_sparse_attention_also_caches_its_indexers_keys():
    sizes = {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128}
    source = from_config("v3.2", DEEPSEEK_V3 | sizes)
    assert kv_cache_of(source, anatomy_of(source), 8, in_fp8=True).bytes_at(1) == 61 * (576 + 128 + 4)


def test_mamba_layers_have_a_state_and_no_cache(model):
    source = read_folder(model("granitemoehybrid"))
    cache = kv_cache_of(source, anatomy_of(source), 1, in_fp8=False)
    assert cache.bytes_at(1001) - cache.bytes_at(1000) == 2 * 2 * 32 * 2
    assert cache.bytes_at(0) > 0


@given(st.floats(1e9, 2e11), st.sampled_from([g for g in catalog.gpus() if g.memory_gb]), st.sampled_from([1, 2, 8]))
def test_the_parts_add_up_and_the_longest_context_is_the_longest(parameters, gpu, tp):
    source = with_config(stand_in(parameters), max_position_embeddings=10**8)
    assert source.parameters == pytest.approx(parameters, rel=0.02)
    cache = kv_cache_of(source, anatomy_of(source), tp, in_fp8=False)

    def at(context):
        return estimate_fit(source, cache, source.tensor_bytes, gpu, tp, context)

    fit = at(4096)
    parts = fit.weights_bytes, fit.kv_cache_bytes, fit.overhead_bytes, fit.margin_bytes, fit.headroom_bytes
    assert sum(parts) == fit.memory_bytes
    assert not at(fit.longest_context + 1).fits
    assert fit.longest_context == 0 or at(fit.longest_context).fits


def test_a_model_that_does_not_fit_is_told_how_many_gpus_it_needs(plan):
    answer = plan("recipe=ptpc_fp8", "gpu=h100", "params=200b")
    assert (answer["supported"], answer["fit"]["fits"]) == (False, False)
    assert "tp=4" in answer["reasons"][0]["fix"]
    assert plan("recipe=ptpc_fp8", "gpu=h100", "params=200b", "tp=4")["supported"]


@pytest.mark.slow
def test_a_context_that_does_not_fit_is_shortened_aloud_or_refused(plan, cli, model, text):
    words = ["recipe=ptpc_int8", "gpu=t4", f"model={model(max_position_embeddings=10**8)}", *text]
    done = cli(*words)
    assert "tokens of context fit" in done.err
    assert f"--max-model-len {plan(*words)['fit']['context']}" in done.out
    assert not plan(*words, "context=100000000")["supported"]


@pytest.mark.parametrize(
    ("model_type", "scaling", "longest"),
    [
        ("llama", {"rope_type": "linear"}, 16384),
        ("llama", {"type": "dynamic"}, 16384),
        # vLLM would refuse a longer --max-model-len for these.
        ("llama", {"rope_type": "yarn", "original_max_position_embeddings": 4096}, 4096),
        ("llama", {"rope_type": "llama3", "original_max_position_embeddings": 2048}, 4096),
        # SGLang would refuse it for this one.
        ("llama", {"type": "linear", "original_max_position_embeddings": 4096}, 4096),
        ("gemma3_text", {"rope_type": "linear"}, 4096),
    ],
)
def test_a_stretched_rope_allows_the_context_that_engines_allow(model_type, scaling, longest, plan, tmp_path):
    stretched = {"model_type": model_type, "max_position_embeddings": 4096, "rope_scaling": scaling | {"factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(stand_in(1e9).config | stretched))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={tmp_path}"]
    assert plan(*words)["fit"]["context"] == longest
    assert plan(*words, f"context={longest}")["supported"]
    assert [reason["where"] for reason in plan(*words, f"context={longest + 1}")["reasons"]] == ["context"]


@pytest.mark.parametrize(
    ("model_type", "scaling", "longest"),
    [
        ("llama", {"rope_type": "yarn", "original_max_position_embeddings": 2048}, 8192),
        ("llama", {"rope_type": "llama3", "original_max_position_embeddings": 2048}, 4096),
        ("gemma3_text", {"rope_type": "linear"}, 4096),
    ],
)
def test_a_sample_may_be_as_long_as_a_stretched_rope_reaches(model_type, scaling, longest, plan, tmp_path):
    stretched = {"model_type": model_type, "max_position_embeddings": 4096, "rope_scaling": scaling | {"factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(stand_in(1e9).config | stretched))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={tmp_path}"]
    assert plan(*words, f"recipe.evaluation.seq_len={longest}")["supported"]
    reasons = plan(*words, f"recipe.evaluation.seq_len={longest + 1}")["reasons"]
    assert [reason["where"] for reason in reasons] == ["recipe.evaluation.seq_len"]


def test_an_unknown_figure_stays_unknown(plan):
    assert plan("recipe=ptpc_int8", "gpu=cpu", "params=7b")["fit"]["fits"] is None
    assert {option["estimated_tokens_per_second"] for option in plan("gpu=mi308x", "params=7b")["options"]} == {None}


def test_what_a_published_config_leaves_out_is_filled_in(model):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    source = replace(read_folder(model()), config=config)
    assert (source.setting("head_dim"), source.setting("max_position_embeddings")) == (256, 131072)
