"""Recipes are found, extended and overridden; a stranger's recipe is pure data."""

from pathlib import Path

import pytest
import yaml
from helpers import command
from hypothesis import given
from hypothesis import strategies as st

from hyperquant import RequestError
from hyperquant.config import recipes
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Recipe


def request(*words):
    return request_from(["gpu=mi300x", *words])


def recipe_from(content, *words):
    Path("mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return request("recipe=mine.yaml", *words).recipe


def test_the_granite_recipe_is_amds():
    recipe = request("recipe=granite_fp8").recipe
    assert (recipe.model, recipe.scheme, recipe.kv_cache) == ("ibm-granite/granite-4.0-h-small", "fp8", "fp8")
    assert (recipe.min_kv_scale, recipe.exclude_layers) == (0.01, ("*router.*", "*lm_head*"))
    assert (recipe.calibration.dataset, recipe.calibration.samples, recipe.calibration.batch_size) == (
        "pileval",
        128,
        16,
    )
    assert recipe.evaluation.tasks == ("gsm8k", "ifeval")


def test_extends_merges_sections_and_replaces_lists():
    Path("recipes").mkdir()
    Path("recipes/Team.yml").write_text("extends: granite_fp8\nlayers: {'*mlp*': int8, '*': fp8}\nrevision: abc")
    recipe = recipe_from("extends: team\ncalibration: {samples: 4}\nexclude_layers: [x]\nlayers: {'*mlp*': mxfp4}")
    assert (recipe.calibration.samples, recipe.calibration.dataset) == (4, "pileval")
    assert recipe.exclude_layers == ("x",)
    assert list(recipe.layers.items()) == [("*", "fp8"), ("*mlp*", "mxfp4")]
    assert recipe.revision == "abc"
    assert request("recipe=team", "model=other/model").recipe.revision is None


def test_the_users_recipe_wins_and_can_extend_its_namesake():
    Path("recipes").mkdir()
    Path("recipes/fp8.yaml").write_text("extends: fp8\nmin_kv_scale: 0.5")
    recipe = request("recipe=fp8").recipe
    assert (recipe.kv_cache, recipe.min_kv_scale) == ("fp8", 0.5)


def test_a_text_file_beside_the_recipe_is_found_from_anywhere(tmp_path):
    Path("team").mkdir()
    Path("team/text.txt").write_text("words")
    Path("team/r.yaml").write_text("scheme: fp8\ncalibration: {dataset: text.txt}")
    assert request("recipe=team/r.yaml").recipe.calibration.dataset == str(tmp_path / "team/text.txt")


def test_any_key_is_overridden_without_a_plus():
    words = [
        "recipe.algorithm=[QuaRot,GPTQ]",
        "recipe.layers={*down_proj:INT8}",
        "recipe.evaluation.text=null",
    ]
    found = request("recipe=FP8", "gpu=MI355X", "recipe.scheme=W_FP8_A_FP8", "recipe.device=1", "+tp=2", *words)
    assert (found.gpu.name, found.tp, found.recipe.scheme, found.recipe.device) == (
        "mi355x",
        2,
        "fp8",
        "cuda:1",
    )
    assert (found.recipe.algorithm, found.recipe.layers) == (("rotation", "gptq"), {"*down_proj": "int8"})
    assert found.recipe.evaluation.text is None


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="$'\""), min_size=1))
@pytest.mark.long
def test_a_path_needs_no_hydra_quoting(name):
    path = f"~/a=b, [é]/{name}"
    assert request("recipe=fp8", f"model={path}").recipe.model == path
    assert request("recipe=fp8", f"output_dir='{path}'").output_dir == path


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfscheme: fp8\r\nkv_cache: no\r\n\r\nmin_kv_scale: 1e-2\r\n",
        "Scheme: FP8\nKV_Cache: none\nmin_kv_scale: '0.01'".encode("utf-16"),
        b"---\n# a title\nscheme: fp8\nmin_kv_scale: .01\ndescription:\nlayers:\nalgorithm:\ncalibration:\n",
        b'{"scheme": "fp8", "min_kv_scale": 0.01}',
    ],
)
def test_a_recipe_as_people_save_it(content):
    assert recipe_from(content) == Recipe(scheme="fp8", min_kv_scale=0.01)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("description: ${oc.env:HOME}", "may not use"),
        ('description: "\\x24\\x7boc.env:HOME}"', "may not use"),
        ("layers: {'${oc.env:HOME}': fp8}", "may not use"),
        ("description: !!python/object/apply:os.getcwd []", "tags"),
        ("a: &a [x]\nb: [*a, *a]", "aliases"),
        ("exclude_layers: [*lm_head*]", "needs quotes"),
        ("exclude_layers:\n  - *lm_head", "needs quotes"),
        ("trust_remote_code: true", "may not set this"),
        ("gpu: {features: [mxfp4]}", "may not set this"),
        ("output_dir: elsewhere", "may not set this"),
        ("export: {output_dir: elsewhere}", "Unknown key"),
        ("defaults: [{/gpu: mi355x}]", "no defaults list"),
        ("hydra: {run: {dir: elsewhere}}", "Unknown key"),
        ("_target_: os.getcwd", "Unknown key"),
        ("scheme: int8", "given twice"),
        ("SCHEME: int8", "given twice"),
        ("extends: mine.yaml", "circle"),
        ("extends: missing.yaml", "no file"),
        ("calibration: {samples: true}", "integer"),
        ("min_kv_scale: .nan", "finite"),
        ("description: 2026-13-45", "cannot be read"),
        pytest.param("a: " + "[" * 8 + "]" * 8, "nested more than 8", id="deep"),
        pytest.param("a: " + "[" * 100_000, "nest", id="bottomless"),
        pytest.param("#" * 1_000_001, "1 MB", id="large"),
        pytest.param("a: [" + "1," * 20_000 + "]", "10,000 values", id="many"),
    ],
)
@pytest.mark.slow
def test_what_a_recipe_may_not_do(content, reason):
    with pytest.raises(RequestError, match=reason):
        recipe_from(f"scheme: fp8\n{content}")


def test_a_package_directive_is_only_a_comment():
    Path("mine.yaml").write_text("# @package _global_\nscheme: fp8\nmodel: a/b")
    found = request("recipe=mine.yaml")
    assert (found.model, found.recipe.model) == (None, "a/b")


KEYS = st.sampled_from([*Recipe.model_fields, "extends", "samples", "dataset", "text", 3, None])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["fp8", "", "???", "a/b", "~x"])


@pytest.mark.slow
@given(st.dictionaries(KEYS, st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(KEYS, x), max_leaves=4)))
def test_any_yaml_gives_a_recipe_or_a_request_error(data):
    try:
        recipe = recipe_from(yaml.safe_dump({"scheme": "fp8"} | data, sort_keys=False))
    except RequestError as error:
        assert error.problems  # noqa: PT017
    else:
        assert recipe_from(recipes.dump(recipe, "again")) == recipe


def test_all_mistakes_come_together_with_file_key_and_nearest_word(cli):
    Path("base.yaml").write_text("scheme: fp88\ncalibration: {sampels: 3}")
    Path("mine.yaml").write_text("extends: base.yaml\nalgorithm: awk")
    done = cli("recipe=mine.yaml", "gpu=mi355", "recipe.kv_cach=fp8", "scheme=fp8", "tp=0", "oops=[")
    assert done.code == 2
    for expected in (
        "base.yaml: scheme",
        "Did you mean fp8?",
        "base.yaml: calibration.sampels",
        "Did you mean samples?",
        "mine.yaml: algorithm",
        "Did you mean awq?",
        "Did you mean mi355x?",
        "Did you mean kv_cache?",
        "Did you mean recipe.scheme?",
        "command line: tp",
        "oops",
    ):
        assert expected in done.err
    assert not Path("outputs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["recipe.schem=x"],
        ["recipe=mxfp4"],
        ["recipe.exclude_layers=[typo]"],
        ["recipe.calibration.dataset=no.txt"],
    ],
)
def test_torch_is_not_imported_for_a_bad_request(words, model):
    done = command("recipe=fp8", "gpu=mi300x", f"model={model()}", *words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2
    assert "hydra" in imported
    assert not imported & {"torch", "transformers", "quark"}
    assert "Traceback" not in done.stderr


def test_it_composes_inside_another_hydra_program(tmp_path):
    from hydra import compose, initialize_config_dir

    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert request("recipe=fp8").recipe.scheme == "fp8"
        assert compose("theirs").answer == 42


@pytest.mark.parametrize("name", ["1.10", "20231101_01", "1e5", "true"])
def test_the_name_of_a_part_of_a_data_set_stays_as_it_was_typed(name):
    keys = [(text, key) for text in ("calibration", "evaluation") for key in ("subset", "split", "column")]
    recipe = request("recipe=fp8", *(f"recipe.{text}.{key}={name}" for text, key in keys)).recipe
    assert {getattr(getattr(recipe, text), key) for text, key in keys} == {name}
