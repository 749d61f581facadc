"""`hyperquant plan`: the verdict, the size and the fit, from headers alone."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import command
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.model.stand_in import stand_in
from hyperquant.planning.fit import estimate_fit, kv_cache_of


@pytest.fixture
def plan(cli):
    def run(*words):
        done = cli("plan", *words, "--json")
        return json.loads(done.out) | {"code": done.code}

    return run


def with_config(checkpoint, **changes):
    return replace(checkpoint, config=checkpoint.config | changes)


def test_plan_imports_no_torch_writes_nothing_and_prints_json_alone(model):
    done = command(
        "plan", "recipe=fp8", "gpu=mi300x", f"model={model()}", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["supported"], answer["reasons"]) == (0, True, [])
    assert {"pattern": "lm_head", "scheme": None, "count": 1} in answer["layers"]
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}
    assert list(Path().iterdir()) == []


def test_every_reason_comes_with_a_fix(plan, cli, model):
    words = ["recipe=fp8", "gpu=t4", "tp=3", f"model={model()}", "recipe.exclude_layers=[*k_proj,typo]"]
    answer = plan(*words)
    assert (answer["code"], answer["supported"]) == (2, False)
    places = {reason["where"] for reason in answer["reasons"]}
    assert places == {"recipe.exclude_layers", "recipe.scheme", "recipe.kv_cache", "recipe.layers", "tp"}
    assert all(reason["fix"] for reason in answer["reasons"])
    job = cli(*words)
    assert all(
        reason["message"] in job.err and reason["message"] in cli("plan", *words).out for reason in answer["reasons"]
    )


@pytest.mark.parametrize("word", ["gpu=nope", "model=./nope", "params=7", "engine=llamacpp"])
def test_a_wrong_request_is_json_too(word, plan, model):
    answer = plan("recipe=fp8", "gpu=mi300x", f"model={model()}", word)
    assert (answer["code"], answer["supported"]) == (2, False)
    assert answer["reasons"]


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "granitemoehybrid", "mixtral"])
@pytest.mark.parametrize(
    "words", [[], ["recipe.scheme=mxfp4"], ["recipe.scheme=int4_wo_32", "recipe.algorithm=[rotation,gptq]"]]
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
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 2, 2 * 576 * 1000),
    ],
)
def test_the_kv_cache_of_each_kind_of_attention(changes, tp, values, model):
    source = with_config(read_folder(model()), **changes)
    assert kv_cache_of(source, anatomy_of(source), tp, in_fp8=False).bytes_at(1000) == 2 * values
    assert kv_cache_of(source, anatomy_of(source), tp, in_fp8=True).bytes_at(1000) == values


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


def test_a_context_that_does_not_fit_is_shortened_aloud_or_refused(plan, cli, model, text):
    words = ["recipe=ptpc_int8", "gpu=t4", f"model={model(max_position_embeddings=10**8)}", *text]
    done = cli(*words)
    assert "tokens of context fit" in done.err
    assert f"--max-model-len {plan(*words)['fit']['context']}" in done.out
    assert not plan(*words, "context=100000000")["supported"]


def test_an_unknown_figure_stays_unknown(plan):
    assert plan("recipe=ptpc_int8", "gpu=cpu", "params=7b")["fit"]["fits"] is None
    assert {option["estimated_tokens_per_second"] for option in plan("gpu=mi308x", "params=7b")["options"]} == {None}


def test_with_no_recipe_every_scheme_is_weighed(plan, cli):
    answer = plan("gpu=mi300x", "params=7b")
    options = {option["scheme"]: option for option in answer["options"]}
    assert options.keys() == {*catalog.schemes(), *catalog.schemes_of("gguf")}
    assert (answer["recommended"], options["mxfp4"]["support"]) == ("ptpc_fp8", "emulated")
    assert options["Q8_0"]["bits_per_weight"] == pytest.approx(8.5, abs=0.02)
    assert options["F16"]["estimated_tokens_per_second"] == pytest.approx(5300 / 14, rel=0.04)
    assert [plan("gpu=t4", "params=16b", f"tp={tp}")["recommended"] for tp in (1, 2)] == ["uint4_wo_32", "ptpc_int8"]
    assert plan("gpu=t4", "params=70b")["recommended"] is None
    assert plan("gpu=t4", "params=7b", "engine=llamacpp")["recommended"] == "Q8_0"
    assert "An estimate" in cli("plan", "gpu=t4", "params=7b").out


@pytest.mark.parametrize("gpu", names_in("gpu"))
def test_the_recommended_command_is_supported(gpu, plan, model):
    advice = plan(f"gpu={gpu}", f"model={model()}")["advice"]
    assert plan(*shlex.split(advice.partition("hyperquant ")[2]))["supported"]


@pytest.mark.parametrize("engine", ["sglang", "llamacpp", "transformers"])
def test_each_engine_gets_a_recommendation(engine, plan, model):
    advice = plan("gpu=h100", f"engine={engine}", f"model={model()}")["advice"]
    assert plan(*shlex.split(advice.partition("hyperquant ")[2]))["supported"]


@pytest.mark.parametrize("engine", names_in("engines"))
@pytest.mark.parametrize(
    ("kind", "scheme"), [("safetensors", "int8"), ("onnx", "int8"), ("gguf", "Q8_0"), ("nf4", "nf4")]
)
def test_an_engine_is_given_only_a_format_that_it_loads(kind, scheme, engine, plan, model):
    words = [f"recipe.scheme={scheme}", f"recipe.export.format={'safetensors' if kind == 'nf4' else kind}"]
    verdict = plan(*words, f"engine={engine}", "gpu=cpu", "allow_emulated=true", f"model={model()}")
    assert verdict["supported"] == (kind in catalog.engine(engine).formats and engine != "sglang")


@pytest.mark.parametrize(
    "words", [["recipe.evaluation.backend=server", "recipe.evaluation.tasks=[gsm8k]"], ["source_url=http://127.0.0.1"]]
)
def test_the_plan_refuses_the_backends_that_the_job_does(words, plan, cli, model):
    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", *words]
    assert plan(*words)["code"] == cli(*words).code == 2


def test_too_little_disk_stops_a_job_before_it_starts(cli, model, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}"]
    done = cli(*words)
    assert (done.code, list(Path().iterdir())) == (2, [])
    assert "of disk" in done.err
    assert "This machine cannot make it" in cli("plan", *words).out


def test_self_text_for_a_model_beyond_memory_names_a_data_set(plan):
    words = ["recipe=fp8", "gpu=mi355x", "tp=16", "params=3t", "recipe.device=cpu"]
    sampled = plan(*words)["this_machine"]
    assert "recipe.calibration.dataset=wikitext" in sampled["problems"][-1]["fix"]
    read = plan(*words, "recipe.calibration.dataset=wikitext", "recipe.evaluation.text=null")["this_machine"]
    assert read["memory_bytes"] < sampled["memory_bytes"] / 20


def test_a_plan_prints_on_an_ascii_terminal(model):
    done = command("plan", "recipe=fp8", "gpu=mi300x", f"model={model()}", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert "longest context" in done.stdout


def test_what_a_published_config_leaves_out_is_filled_in(model):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    source = replace(read_folder(model()), config=config)
    assert (source.setting("head_dim"), source.setting("max_position_embeddings")) == (256, 131072)


def test_the_plan_knows_that_the_output_folder_is_taken(plan, quantized, model):
    answer = plan("recipe=fp8", "gpu=mi300x", f"model={model()}", f"output_dir={quantized().run_folder}")
    assert (answer["code"], answer["reasons"][0]["where"]) == (2, "output_dir")
