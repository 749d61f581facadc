"""Which schemes an engine runs on which GPUs, and what happens to the others."""

import json
from pathlib import Path

import pytest
from helpers import text_of

from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.planning.matrix import rule_for


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("fp8", "UUNNNUUNNN"),
        ("fp8_block", "UUNNNUUNNN"),
        ("mxfp8", "EEEENWWWWN"),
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
            matching([name for entry in catalog.formats().values() for name in entry.schemes], pattern)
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
