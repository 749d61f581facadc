"""Hydra's own habits: --cfg, --info, ~KEY and +KEY."""

import logging
from pathlib import Path

import pytest
import yaml
from matrix import wider

from hyperquant import RequestError
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Recipe, Settings


def request(*words):
    return request_from(["recipe=granite_fp8", "gpu=mi300x", *words])


@pytest.mark.slow
def test_cfg_shows_each_part_and_runs_nothing(cli):
    words = ["recipe=fp8", "gpu=h100", "tp=2", "recipe.calibration.samples=3"]
    job, hydra, both = (yaml.safe_load(cli(*words, "--cfg", part).out) for part in ("job", "hydra", "all"))
    assert (job["tp"], job["gpu"]["arch"], job["recipe"]["calibration"]["samples"]) == (2, "sm90", 3)
    assert list(hydra) == ["hydra"]
    assert hydra["hydra"]["runtime"]["choices"].items() >= {"recipe": "fp8", "gpu": "h100"}.items()
    assert set(both) == {*job, "hydra"}
    assert yaml.safe_load(cli("plan", *words, "-c", "job").out) == job
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_the_recipes_package_is_a_recipe(cli):
    words = ["recipe=granite_fp8", "quantize=gptq", "~recipe.min_kv_scale"]
    Path("saved.yaml").write_text(cli(*words, "--cfg", "job", "--package", "recipe").out)
    assert request("recipe=saved.yaml").recipe == request(*words).recipe
    assert cli(*words, "--cfg=job", "-p", "recipe.scheme").out == "fp8\n"


def test_resolve_fills_in_hydras_own_values(cli):
    assert "${now:" in cli("--cfg", "hydra", "-p", "hydra.run").out
    assert "${" not in cli("--cfg", "hydra", "-p", "hydra.run", "--resolve").out


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ([], "scheme: fp8"),
        *wider(
            (["defaults"], "recipe/fp8"),
            (["defaults-tree"], "gpu: t4"),
            (["searchpath"], "pkg://hydra.conf"),
            (["plugins"], "BashCompletion"),
        ),
    ],
)
def test_info(topic, expected, cli):
    before = (list(logging.root.handlers), logging.root.level)
    done = cli("--info", *topic, "recipe=fp8", "gpu=t4")
    assert (done.code, done.err) == (0, "")
    assert expected in done.out
    assert (logging.root.handlers, logging.root.level) == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--config-name other", "recipe="),
        ("-cp=conf", "--config-dir"),
        ("--experimental-rerun x", "recipe.yaml"),
        ("--hydra-help", "--help"),
        ("--resolve", "Add --cfg"),
        ("-p recipe", "Add --cfg"),
        ("--cfg", "expected one argument"),
        ("--cfg jobs", "invalid choice"),
        ("--cfg job -m", "cannot be combined"),
        ("--cfg job -p nothing", "not in the config"),
        ("--cfg job recipe.kv_cach=fp8", "kv_cache"),
        ("--config-dirs x", "Did you mean --config-dir?"),
        ("--fast", "KEY=VALUE"),
        ("-sc install=tcsh", "bash, zsh or fish"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_explained(words, expected, cli):
    done = cli("recipe=fp8", "gpu=t4", *words.split())
    assert (done.code, done.out) == (2, "")
    assert expected in done.err


@pytest.mark.long
def test_deleting_any_key_of_a_recipe_gives_its_default_and_changes_no_other():
    whole = request().recipe
    for key in Recipe.model_fields.keys() - {"scheme"}:
        assert request(f"~recipe.{key}").recipe == whole.model_copy(update={key: getattr(Recipe(), key)})


@pytest.mark.parametrize(
    ("words", "same_as"),
    [
        ("~recipe.kv_cache=fp8 ~recipe.attention", "recipe.kv_cache=null"),
        ("tp=2 quantize=int8 ~tp ~quantize", ""),
        ("+tp=2 ++recipe.evaluation.strict=true +gpu=t4", "tp=2 recipe.evaluation.strict=true gpu=t4"),
        *wider(
            ("~recipe.calibration.samples", "recipe.calibration.samples=16"),
            ("recipe.layers={mlp:int8} ~recipe.layers.mlp", ""),
            ("~bench ~bench.seed ~recipe.goal.max_kl", ""),
            ("~tp tp=2", "tp=2"),
            ("output_dir=x ~output_dir=x", ""),
            ("recipe.device=cpu ~recipe.device recipe.device=all", "recipe.device=all"),
            ("~gpu.memory_gb", "gpu.memory_gb=null"),
            ("~recipe recipe.scheme=int8", "recipe= recipe.scheme=int8"),
        ),
    ],
)
def test_deletions_and_additions_apply_in_order(words, same_as):
    keys = set(Settings.model_fields)
    assert request(*words.split()).model_dump(include=keys) == request(*same_as.split()).model_dump(include=keys)


@pytest.mark.parametrize("pattern", ["*down_proj", *wider("attention", "model.layers.0", "first:2")])
def test_any_pattern_can_be_deleted_from_layers(pattern):
    Path("mine.yaml").write_text(yaml.safe_dump({"scheme": "fp8", "layers": {pattern: "int8", "mlp": "mxfp4"}}))
    assert request("recipe=mine.yaml", f"~recipe.layers.{pattern}").recipe.layers == {"mlp": "mxfp4"}


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("~recipe.kv_cach", "Did you mean kv_cache"),
        ("~kv_cache", "Did you mean ~recipe.kv_cache"),
        ("~recipe.kv_cache=int8", "It is fp8 and not int8"),
        ("~recipe.exclude_layers.0", "whole list"),
        *wider(
            ("~recipe=fp8", "cannot be deleted"),
            ("~recipe.layers.mlp", "no such entry"),
            ("~recipe.layers.*mlp", "no such entry"),
            ("~recipe.scheme.x", "no such entry"),
            ("~recipe.scheme", "names no scheme"),
            ("~gpu", "None is given"),
            ("~/model", "not KEY=VALUE"),
        ),
    ],
)
def test_a_deletion_that_cannot_be_made_is_refused(word, reason):
    with pytest.raises(RequestError, match=reason):
        request(word)


def test_a_callers_stored_configs_and_ours_stay_apart(monkeypatch):
    from hydra.core.config_store import ConfigStore

    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store(name="config", node={"learning_rate": 1})
    assert request().recipe.scheme == "fp8"
    assert "config.yaml" in store.repo
    assert "recipe" not in store.repo
