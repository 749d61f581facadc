"""What is refused or skipped before anything runs."""

import json
from pathlib import Path

import pytest

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.core.conf import names_in
from hyperquant.planning.matrix import rule_for
from hyperquant.planning.verdict import judge


@pytest.fixture
def verdict(model):
    def of(*words, model_type="llama", **changes):
        return judge(request_from(["recipe=fp8", "gpu=mi355x", f"model={model(model_type, **changes)}", *words]))

    return of


def text_of(problems):
    return "\n".join(map(str, problems))


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("fp8", "UUNNNUUNNN"),
        ("ptpc_int8", "NNNNNNNNNU"),
        ("uint4_wo_64", "WWWWWWWWWW"),
        ("mxfp4", "EEEENWWWWN"),
        ("mxfp4_fp8", "EEEENEEEEE"),
        ("mxfp4_weight_only", "EEEEEWWWWW"),
        ("nvfp4", "EEEEEWWWWN"),
        ("amdfp4", "UUUUUUUUUU"),
    ],
)
def test_vllms_dense_matrix(scheme, expected):
    gpus = {gpu.name: gpu for gpu in catalog.gpus()}
    names = ("mi210", "w7900", "mi300x", "r9700", "mi355x", "t4", "a100", "l40s", "h100", "b200")
    assert (
        "".join(rule_for(catalog.engine("vllm"), gpus[name], scheme).support[0] for name in names).upper() == expected
    )


@pytest.mark.parametrize("name", names_in("engines"))
def test_an_engines_rules_name_real_schemes_and_gpus_and_say_why_not(name):
    from fnmatch import filter as matching

    engine = catalog.engine(name)
    for rule in engine.rules + engine.kv_cache + engine.attention:
        assert all(
            matching([s for kind in catalog.formats() for s in catalog.schemes_of(kind)], pattern)
            for pattern in rule.schemes
        )
        assert all(any(gpu.has_any((tag,)) for gpu in catalog.gpus()) for tag in rule.gpus or ())
        assert rule.why or rule.support in ("native", "weight-only")


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp4_fp8"])
def test_emulated_is_refused_with_what_would_work(recipe, verdict, cli, model):
    assert verdict(f"recipe={recipe}").reasons == []
    assert verdict(f"recipe={recipe}", "gpu=mi300x", "allow_emulated=true").reasons == []
    done = cli(f"recipe={recipe}", "gpu=mi300x", f"model={model()}")
    assert done.code == 2
    assert all(word in done.err for word in ("emulated", "ptpc_fp8", "mi355x", "allow_emulated=true"))
    assert not Path("outputs").exists()


def test_unsupported_is_refused_even_where_emulation_is_allowed(verdict):
    assert "unsupported on mi210" in text_of(verdict("gpu=mi210", "allow_emulated=true").refusals)


def test_a_scheme_in_layers_is_checked_too(verdict):
    assert "mxfp4 is emulated" in text_of(verdict("gpu=mi300x", "recipe.layers={*mlp:mxfp4}").refusals)


def test_skip_gives_the_source(cli, model):
    done = cli("recipe=mxfp4", "gpu=mi300x", f"model={model()}", "on_unsupported=skip", "output_dir=run")
    result = json.loads(Path("run/result.json").read_text())
    assert done.code == 0
    assert done.out.startswith("QUANTIZATION_SKIPPED: mxfp4 is emulated on mi300x")
    assert (result["status"], result["model_path"]) == ("skipped", str(model()))
    assert not Path("run/model").exists()


def test_skip_needs_no_hub(cli):
    done = cli("recipe=granite_fp8", "gpu=mi210", "on_unsupported=skip")
    assert done.code == 0
    assert "Serve: vllm serve ibm-granite/granite-4.0-h-small\n" in done.out


@pytest.mark.parametrize("word", ["recipe.exclude_layers=[typo]", "model=./missing"])
def test_skip_does_not_hide_a_mistake(word, cli, model):
    assert cli("recipe=mxfp4", "gpu=mi300x", f"model={model()}", "on_unsupported=skip", word).code == 2


def test_a_pattern_that_matches_nothing_names_the_nearest_layers(verdict):
    mistakes = text_of(verdict("recipe.exclude_layers=[*dwon_proj]", "recipe.layers={*norm:int8}").mistakes)
    assert "'*dwon_proj' matches no layer of the model. The nearest layers are model.layers.*.mlp.down_proj" in mistakes
    assert "'*norm' matches no layer" in mistakes


def test_it_is_a_warning_when_the_recipes_own_model_was_replaced(verdict):
    found = verdict("recipe=granite_fp8")
    assert found.reasons == []
    assert "'*router.*' matches no layer" in found.warnings[0]
    assert found.plan.recipe.exclude_layers == ("*lm_head*",)


def test_patterns_match_tensors_modules_and_transformers_names(verdict):
    assert verdict("recipe=granite_fp8", model_type="granitemoehybrid").warnings == []
    for pattern in ("*.w?", "*mlp.experts*", "*block_sparse_moe", "*experts.*.weight"):
        plan = verdict(f"recipe.exclude_layers=[{pattern}]", model_type="mixtral").plan
        assert {layer.role for layer in plan.selection.schemes} == {"dense"}


@pytest.mark.parametrize("pattern", ["*", "model", "*_proj"])
def test_nothing_left_to_quantize_is_a_mistake(pattern, verdict):
    assert "Nothing is left to quantize" in text_of(verdict(f"recipe.exclude_layers=[{pattern}]").mistakes)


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
        ("llama", ["recipe.scheme=ptpc_int8", "gpu=t4"], "FP8 KV cache is unsupported on t4"),
        ("phi3", [], "does not read KV-cache scales on qkv_proj"),
        ("granitemoehybrid", ["engine=sglang"], "SGLang does not read KV-cache scales"),
        ("mixtral", ["engine=transformers", "allow_emulated=true"], "fp8 for experts is unsupported"),
    ],
)
def test_what_the_engine_would_not_load_is_refused(model_type, words, reason, verdict):
    assert reason in text_of(verdict(*words, model_type=model_type).refusals)


def test_a_group_must_divide_the_layer(verdict):
    found = verdict("recipe.scheme=uint4_wo_128", intermediate_size=192)
    assert "input width 192 does not divide by 128" in text_of(found.refusals)
