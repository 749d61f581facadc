"""Hands the formats and the algorithms to the plan, which lies below them and cannot import them."""

from hyperquant.config.schema import Request
from hyperquant.formats import all_formats
from hyperquant.planning import verdict
from hyperquant.planning.inputs import judge_with_digests
from hyperquant.planning.plan import Capabilities
from hyperquant.planning.source import OpenModels
from hyperquant.quantize.algorithms import declarations


def capabilities() -> Capabilities:
    """Every format's rules and every algorithm's declaration. This imports no torch."""
    return Capabilities(all_formats(), declarations())


def judge(request: Request, models: OpenModels | None = None) -> verdict.Verdict:
    """The plan for a request, and every reason against it. Requests that are given the same `models` share them."""
    return judge_with_digests(request, lambda plain: verdict.judge(plain, capabilities(), models or OpenModels()))
