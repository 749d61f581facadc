"""All that can be said of a job without doing it."""

from hyperquant.config.schema import Request
from hyperquant.core.errors import RequestError
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.planner import judge
from hyperquant.planning.evaluation import backend_mistakes
from hyperquant.planning.needs import Needs, estimate_needs
from hyperquant.planning.verdict import Verdict


def preview(request: Request) -> tuple[Verdict, Needs | None]:
    """Returns the verdict on the job and its folder and, if it has a plan, what that needs of this machine."""
    verdict = judge(request)
    if not verdict.refusals:
        verdict.mistakes += backend_mistakes(request, is_made=False)
    try:
        RunFolder.for_request(request)
    except RequestError as error:
        verdict.mistakes += error.problems
    if verdict.plan is None:
        return verdict, None
    return verdict, estimate_needs(verdict.plan)
