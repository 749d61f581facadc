"""What a request's words for layers select in each family, and what the user is told of it."""

import json
from pathlib import Path

import pytest
from helpers import text_of
from plans import plan_of
from tiny_families import FAMILIES, save_family

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge

QUICK = ("gpt_neox", "granitemoehybrid", "deepseek_v3")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = save_family(tmp_path_factory.mktemp(name), name)
        return folders[name]

    return folder_of


def verdict_on(source, text, *words):
    return judge(request_from([f"quantize={text}", "gpu=mi355x", f"model={source}", *words]))


def by_role(plan):
    schemes = {}
    for layer, scheme in plan.selection.schemes.items():
        schemes.setdefault(layer.role, set()).add(scheme)
    return schemes


def each_family():
    for name in FAMILIES:
        yield pytest.param(name, marks=pytest.mark.slow if name in QUICK else pytest.mark.long)


@pytest.mark.parametrize("name", list(each_family()))
def test_with_no_scheme_for_the_model_just_the_named_layers_are_quantized(name, family):
    everything = verdict_on(family(name), "fp8").plan.selection.schemes
    wanted = {"experts": "mxfp4", "attention": "fp8"}
    expected = {layer: wanted[layer.role] for layer in everything if layer.role in wanted}
    has_experts = "mxfp4" in expected.values()
    for text in ("mxfp4 for experts, attention in fp8", "attention in fp8, mxfp4 for experts"):
        found = verdict_on(family(name), text)
        if not has_experts:
            assert "This model has no experts to quantize" in text_of(found.mistakes)
            continue
        if "fp8" not in expected.values():
            assert "This model has no attention to quantize" in text_of(found.mistakes)
            continue
        assert found.mistakes == []
        assert found.plan.selection.schemes == expected
        assert found.plan.recipe.scheme in expected.values()


@pytest.mark.slow
def test_a_word_that_is_no_modules_name_means_its_role(family):
    plan = plan_of(family("gpt_neox"), "quantize=fp8, ffn in ptpc_fp8, exclude attention and lm_head")
    assert by_role(plan) == {"mlp": {"ptpc_fp8"}}
    assert plan.recipe.exclude_layers == ("attention", "head")
    searched = plan_of(family("gpt_neox"), "recipe=auto", "quantize=exclude attention")
    assert "attention" not in by_role(searched)


@pytest.mark.slow
def test_a_word_for_layers_means_their_role_and_not_their_name(family):
    found = by_role(verdict_on(family("deepseek_v3"), "ptpc_fp8, mxfp4 for experts").plan)
    assert (found["experts"], found["shared_experts"]) == ({"mxfp4"}, {"ptpc_fp8"})


@pytest.mark.slow
def test_a_word_is_heeded_where_a_recipes_model_is_replaced(family):
    assert by_role(verdict_on(family("gpt_neox"), "exclude attention", "recipe=mistral_nemo_fp8").plan).keys() == {
        "mlp"
    }


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("mxfp4 for experts", "This model has no experts to quantize"),
        ("fp8, mxfp4 for experts", "This model has no experts to quantize"),
        ("fp8, exclude block 9", "'*layers.9' matches no layer"),
    ],
)
def test_words_for_what_the_model_lacks_are_refused(text, reason, model):
    assert reason in text_of(verdict_on(model(), text).mistakes)


DOWN_PROJ = {"scheme": "fp8", "layers": {"*down_proj": "ptpc_fp8"}}


@pytest.mark.parametrize(
    ("text", "recipe", "down_proj", "up_proj", "q_proj"),
    [
        ("fp8, down_proj in ptpc_fp8, feed forward in mxfp4", None, "ptpc_fp8", "mxfp4", "fp8"),
        ("fp8, down_proj in ptpc_fp8, ffn in mxfp4", None, "ptpc_fp8", "mxfp4", "fp8"),
        ("mxfp4, first block in fp8, mlp in ptpc_fp8", None, "fp8", "fp8", "fp8"),
        ("mxfp4, first layer in fp8, mlp in ptpc_fp8", None, "fp8", "fp8", "fp8"),
        ("everything else in mxfp4", DOWN_PROJ, "ptpc_fp8", "mxfp4", "mxfp4"),
        ("down_proj in mxfp4, rest in bf16", {"extends": "fp8"}, "mxfp4", None, None),
        ("down_proj in mxfp4, keep the rest in bf16", DOWN_PROJ, "mxfp4", None, None),
        ("only down_proj, rest in bf16", {"extends": "fp8"}, "fp8", None, None),
    ],
)
def test_the_more_specific_clause_wins(text, recipe, down_proj, up_proj, q_proj, model):
    found = judge(request_from([f"quantize={text}", "gpu=mi355x", f"model={model()}"], recipe_keys=recipe))
    first = {layer.leaf: scheme for layer, scheme in found.plan.selection.schemes.items() if ".0." in layer.name}
    assert [first.get(leaf) for leaf in ("down_proj", "up_proj", "q_proj")] == [down_proj, up_proj, q_proj]
    assert found.mistakes == []
    assert not any("no effect" in warning for warning in found.warnings)


@pytest.mark.parametrize("clauses", ["down_proj in mxfp4, mlp in ptpc_int8", "mlp in ptpc_int8, down_proj in mxfp4"])
@pytest.mark.parametrize("unrelated", ["", ", kv cache in bf16", ", keep the router in bf16", ", 8 samples"])
def test_the_narrower_clause_wins_whatever_else_is_said(clauses, unrelated, model):
    schemes = verdict_on(model(), f"ptpc_fp8, {clauses}{unrelated}").plan.selection.schemes
    found = {layer.name.rpartition(".")[2]: scheme for layer, scheme in schemes.items()}
    assert (found["down_proj"], found["up_proj"], found["q_proj"]) == ("mxfp4", "ptpc_int8", "ptpc_fp8")


@pytest.mark.parametrize("rest", ["the rest", "everything else", "other layers"])
def test_the_rest_is_what_the_recipe_does_not_name(rest, model):
    found = by_role(verdict_on(model("qwen3_moe"), f"{rest} in fp8", "recipe=mxfp4_moe").plan)
    assert (found["experts"], found["attention"]) == ({"mxfp4"}, {"fp8"})


def test_a_plan_a_refused_job_and_a_sweep_say_which_meaning_was_taken(cli, plan, model):
    words = ["quantize=fp8, fp8 attention", "gpu=mi300x", f"model={model()}"]
    note = "'fp8 attention' was taken to mean that attention is computed in FP8"
    assert note in plan(*words)["warnings"][0]
    for done in (cli("plan", *words), cli(*words), cli("-m", *words)):
        assert (done.out + done.err).count(note) == 1


@pytest.mark.slow
def test_a_job_quantizes_the_named_layers_and_keeps_how_it_was_understood(cli, model, text):
    words = ["gpu=mi355x", f"model={model('mixtral')}", "recipe.device=cpu", *text]
    done = cli("quantize=mxfp4 for experts, attention in fp8", *words, "output_dir=run")
    note = "'attention in fp8' was taken to mean that the weights"
    assert (done.code, done.err.count(note)) == (0, 1)
    assert note in json.loads(Path("run/result.json").read_text())["warnings"][0]
    again = plan_of(model("mixtral"), "recipe=run/recipe.yaml")
    assert by_role(again) == {"attention": {"fp8"}, "experts": {"mxfp4"}}
