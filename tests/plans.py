"""Overrides and plans that the tests of several layers share."""

from pathlib import Path

from hyperquant.config.compose import request_from
from hyperquant.formats import format_for
from hyperquant.planning.verdict import judge
from hyperquant.runtime.source import Workbench

FOUR_BIT = ("recipe.scheme=int4_wo_32", "recipe.kv_cache=null")
EIGHT_BIT = ("recipe.scheme=ptpc_int8", "recipe.kv_cache=null")


def plan_of(source, *words):
    """Returns the plan of a job that must not be refused."""
    verdict = judge(request_from(["gpu=mi355x", f"model={source}", *words]))
    assert verdict.reasons == []
    return verdict.plan


def search_plan_of(source, *words):
    """Returns the plan of recipe=auto, whose size is that of the smallest choice."""
    return plan_of(source, "recipe=auto", *words)


def format_of(result):
    """Returns the format that wrote a finished run's model."""
    plan = plan_of(result.model, f"recipe={result.run_folder}/recipe.yaml")
    return format_for(Workbench(plan, None, Path()), plan)
