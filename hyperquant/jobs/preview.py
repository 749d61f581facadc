"""All that can be said of a job without doing it. `hyperquant plan` and the job itself both go by this."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.planner import judge
from hyperquant.jobs.provenance import job_key
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.planning.duration import estimate_seconds
from hyperquant.planning.evaluation import backend_mistakes
from hyperquant.planning.needs import Needs, estimate_needs
from hyperquant.planning.plan import Plan
from hyperquant.planning.source import OpenModels
from hyperquant.planning.verdict import Verdict
from hyperquant.text.sources import Corpus, Purpose, read_corpus, text_source


def preview(request: Request, models: OpenModels | None = None) -> tuple[Verdict, Needs | None]:
    """Returns the verdict on the job, its folder and its texts, and what its plan needs of this machine."""
    verdict = judge(request.model_copy(update={"is_preview": True}), models)
    if not verdict.refusals:
        verdict.mistakes += backend_mistakes(request, is_made=False)
    plan = verdict.plan
    if verdict.reasons or plan is None or not plan.source.files or folder_with_its_model(plan) is None:
        verdict.mistakes += folder_problems(plan.request if plan else request)
    if plan is None:
        return verdict, None
    if not verdict.reasons:
        verdict.mistakes += read_corpora(plan, plan.needs_calibration, only_files=True)[1]
    return verdict, replace(needs_of(plan), seconds=estimate_seconds(plan))


def needs_of(plan: Plan) -> Needs:
    """What the plan's job needs of this machine, beyond what a stopped one has done already."""
    output_dir = plan.request.output_dir
    folder = RunFolder(absolute(output_dir or "outputs/new"))
    return estimate_needs(plan, folder.finished_bytes(plan.weights_key, search_beside=output_dir is None))


def folder_problems(request: Request) -> list[Problem]:
    """Why the request's job may not use its folder."""
    try:
        RunFolder.for_request(request)
    except RequestError as error:
        return list(error.problems)
    return []


def folder_with_its_model(plan: Plan) -> RunFolder | None:
    """The folder in which the same command has made its model already, unless that was since measured otherwise."""
    folder = RunFolder.with_the_model_of(plan.request, cache(partial(job_key, plan)))
    if folder is None or folder.published_result().status == "failed":
        return folder
    return folder if SavedRecipe.read(folder.path).recipe.evaluation == plan.recipe.evaluation else None


def read_corpora(plan: Plan, calibrates: bool, only_files: bool = False) -> tuple[dict[Purpose, Corpus], list[Problem]]:
    """Reads the job's texts, and returns those that can be read and what is wrong with the others."""
    purposes: list[Purpose] = ["calibration", "evaluation"] if calibrates else ["evaluation"]
    if not plan.can_run:
        purposes = []
    corpora = {}
    problems: list[Problem] = []
    for purpose in purposes:
        source = text_source(plan.recipe, purpose)
        if source is None or (only_files and not Path(source.name).is_absolute()):
            continue
        try:
            corpora[purpose] = read_corpus(source)
        except RequestError as error:
            problems += error.problems
    return corpora, problems
