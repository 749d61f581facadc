"""Hands the formats to the plan, which lies below them and cannot import them."""

from hyperquant.config.schema import Request
from hyperquant.formats import all_formats
from hyperquant.planning import verdict
from hyperquant.planning.inputs import dropped_base_warning, judge_with_digests, with_base_of_a_copy
from hyperquant.planning.source import OpenModels


def judge(request: Request, models: OpenModels | None = None) -> verdict.Verdict:
    """The plan for a request, and every reason against it. Requests that are given the same `models` share them."""
    request = with_base_of_a_copy(request)
    # A later job may start from the plan's request, and these two are then long settled.
    settled = request.model_copy(update={"dropped_base": None, "warnings": ()})
    found = judge_with_digests(settled, lambda plain: verdict.judge(plain, all_formats(), models or OpenModels()))
    found.warnings[:0] = request.warnings
    if request.dropped_base and found.plan and not request.params:
        found.warnings.append(dropped_base_warning(request.dropped_base, found.plan.source))
    return found
