"""The JSON Schema of recipes, judged by the jsonschema package and held against hyperquant's own reading."""

import json
from functools import cache
from pathlib import Path

import pytest
import yaml
from helpers import ROOT
from jsonschema import Draft7Validator

from hyperquant.config import recipes
from hyperquant.config.json_schema import choices, recipe_schema


@cache
def validator():
    return Draft7Validator(recipe_schema())


def keys_of(schema, path=()):
    for name, inner in schema.get("properties", {}).items():
        yield (*path, name), inner
        yield from keys_of(inner, (*path, name))


def recipe_with(path, value):
    for key in reversed(path):
        value = {key: value}
    return value


def test_the_committed_copy_is_current(cli):
    printed = cli("schema").out
    assert printed == (ROOT / "conf/recipe.schema.json").read_text(), "Run: hyperquant schema > conf/recipe.schema.json"
    Draft7Validator.check_schema(json.loads(printed))


def test_every_key_has_a_description():
    missing = [".".join(path) for path, key in keys_of(validator().schema) if not key["description"]]
    assert missing == [], "Describe them in conf/recipe_keys.yaml."


def test_every_shipped_and_stored_recipe_passes():
    files = [*ROOT.glob("recipes/*.yaml"), *ROOT.glob("tests/stored/**/recipe.yaml")]
    assert len(files) > 20
    for file in files:
        validator().validate(yaml.safe_load(file.read_text()))


def test_a_runs_recipe_passes(quantized):
    validator().validate(yaml.safe_load(Path(quantized().run_folder, "recipe.yaml").read_text()))


@pytest.mark.parametrize(
    ("content", "is_valid"),
    [
        ("scheme: FP8", True),
        ("scheme: w_fp8_a_fp8", True),
        ("scheme: q4_k_m", True),
        ("algorithm: gptq", True),
        ("algorithm: [QuaRot, gptq]", True),
        ("algorithm: none", True),
        ("kv_cache: no", True),
        ("kv_cache: 'off'", True),
        ("exclude_layers: lm_head", True),
        ("{description: , layers: , calibration: , goal: }", True),
        ("{min_kv_scale: 1e-2, revision: 1234567, device: 1}", True),
        ("evaluation: {text: off, tasks: gsm8k, strict: 'yes'}", True),
        ("goal: {schemes: mxfp4, quality: High}", True),
        ("schem: fp8", False),
        ("scheme: fp9", False),
        ("algorithm: [awk]", False),
        ("kv_cache: int8", False),
        ("layers: {mlp: fp88}", False),
        ("calibration: {sampels: 3}", False),
        ("calibration: {samples: 0}", False),
        ("evaluation: {max_gap: 3}", False),
        ("export: {format: ggml}", False),
        ("device: tpu", False),
        ("trust_remote_code: true", False),
    ],
)
def test_the_schema_and_hyperquant_agree(content, is_valid):
    recipe = yaml.safe_load(content)
    assert validator().is_valid(recipe) == is_valid
    assert (recipes.load(recipe)[1] == []) == is_valid


@pytest.mark.slow
def test_they_agree_on_every_key_with_every_kind_of_value():
    for path, key in keys_of(validator().schema):
        # The values of these two must also name something.
        if path[0] in ("extends", "digests"):
            continue
        for value in (None, 7, -3, 0.25, "nonsense", ["nonsense"], [], {"nonsense": "fp9"}, *choices(key)[:3]):
            recipe = recipe_with(path, value)
            is_taken = recipes.load(recipe)[1] == []
            # hyperquant also takes an empty list for no layers.
            assert validator().is_valid(recipe) == is_taken or recipe == {"layers": []}, recipe
