"""The work of planning grows no faster than a model's tensors. It is counted in lines run, which no clock disturbs."""

import sys
from functools import cache

import pytest
from frontier import export_of, write_model
from plans import plan_of

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.formats import all_formats
from hyperquant.formats.checks.structure import check_structure, misread_layers
from hyperquant.formats.quark.contents import Contents
from hyperquant.jobs.planner import judge
from hyperquant.planning import needs, patterns
from hyperquant.planning.machine import Machine
from hyperquant.planning.needs import estimate_needs
from hyperquant.planning.options import survey_options
from hyperquant.planning.verdict import judge_variant
from hyperquant.quantize.quark_adapter.specs import quantization_config

pytestmark = pytest.mark.slow

TARGET = ["gpu=mi355x", "gpu.memory_gb=null", "recipe.device=cpu"]
MIXED = ["recipe=mxfp4", "recipe.layers={experts:ptpc_fp8,*o_proj:ptpc_fp8}", "recipe.exclude_layers=[*shared*]"]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    @cache
    def write(blocks, experts):
        sizes = {"num_hidden_layers": blocks, "n_routed_experts": experts, "first_k_dense_replace": 0}
        return write_model(tmp_path_factory.mktemp("moe") / "model", **sizes)

    return write


def lines_run(work):
    count = 0

    def trace(_frame, _event, _argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def planning(folder, *words):
    request = request_from([*TARGET, f"model={folder}", *words])

    def work():
        verdict = judge(request)
        assert verdict.reasons == []
        estimate_needs(verdict.plan)

    return work


def checking(folder, *words):
    plan = plan_of(folder, *TARGET, *words)

    def work():
        contents = Contents(export_of(plan, quantization_config(plan, [])), plan.source)
        assert list(check_structure(contents)) == []
        assert list(misread_layers(contents, catalog.engine("vllm"))) == []

    return work


@pytest.mark.parametrize("sizes", [[(2, 2), (4, 2), (6, 2)], [(1, 12), (1, 20), (1, 28)]], ids=["blocks", "experts"])
@pytest.mark.parametrize(
    ("task", "words"),
    [
        (planning, ["recipe=fp8_block"]),
        (planning, ["recipe=int4_tuned", "recipe.scheme=mxfp4"]),
        (planning, MIXED),
        (planning, ["recipe=auto"]),
        (planning, ["recipe=gguf_q4_k_m", "engine=llamacpp"]),
        (checking, MIXED),
    ],
)
def test_each_further_block_or_expert_costs_the_same(task, words, sizes, moe, monkeypatch):
    # A warning that the largest model does not fit this machine would count too.
    monkeypatch.setattr(needs, "this_machine", lambda _device: Machine(10**13, uses_gpu=False))
    task(moe(*sizes[0]), *words)()  # The first call fills caches.
    small, middle, large = (lines_run(task(moe(*size), *words)) for size in sizes)
    assert large - middle <= 1.003 * (middle - small)


def test_no_recipe_costs_little_more_for_each_expert_than_one_recipe(moe):
    def surveying(folder):
        request = request_from([*TARGET, f"model={folder}"], needs_recipe=False)
        return lambda: survey_options(request, all_formats())

    few, many = moe(1, 12), moe(1, 36)
    surveying(few)()
    planning(few, "recipe=fp8")()
    for_all = lines_run(surveying(many)) - lines_run(surveying(few))
    for_one = lines_run(planning(many, "recipe=fp8")) - lines_run(planning(few, "recipe=fp8"))
    assert for_all < 1.5 * for_one


def test_a_pattern_for_one_block_is_tried_on_that_blocks_names_alone(moe, monkeypatch):
    plan = plan_of(moe(8, 2), *TARGET, "recipe=ptpc_fp8")
    tried = []
    monkeypatch.setattr(patterns, "filter", lambda test, names: tried.append(names) or filter(test, names), False)
    recipe = plan.recipe.model_copy(update={"layers": {"model.layers.3.*.experts": "mxfp4"}})
    variant = judge_variant(plan.request.model_copy(update={"recipe": recipe}), plan).plan
    assert list(variant.selection.schemes.values()).count("mxfp4") == 6
    assert {name for names in tried for name in names} == set(plan.anatomy.blocks[3])


@pytest.mark.parametrize(
    "words",
    [
        MIXED,
        [
            "recipe=ptpc_fp8",
            "engine=transformers",
            "allow_emulated=true",
            "recipe.exclude_layers=[*.experts.1?.up_proj]",
        ],
        ["recipe=nf4", "engine=transformers"],
        ["recipe=gguf_q4_k_m", "engine=llamacpp", "recipe.exclude_layers=[*experts.*.down_proj]"],
    ],
)
def test_one_expert_for_all_gives_the_size_that_all_of_them_give(words, moe):
    plan = judge(request_from([*TARGET, f"model={moe(1, 24)}", *words])).plan
    assert len(plan.condensed.anatomy.layers) < len(plan.anatomy.layers) / 4
    assert plan.export_bytes == plan.format_rules.export_bytes(plan)


def test_counts_and_messages_include_the_experts_that_one_stands_for(moe, plan):
    planned = plan(*TARGET, f"model={moe(1, 24)}", "recipe=mxfp4_moe", "tp=128")
    assert {"pattern": "model.layers.*.mlp.experts.*.up_proj", "scheme": "mxfp4", "count": 24} in planned["layers"]
    assert any("experts.0.down_proj and 23 more" in reason["message"] for reason in planned["reasons"])
