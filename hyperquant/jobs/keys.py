"""Digests of a plan, by which a sweep or a stopped job knows the work that it has done already."""

from collections.abc import Callable
from pathlib import Path

from hyperquant.config.digests import content_digest
from hyperquant.core import cache
from hyperquant.core.locations import absolute
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.identity import identity
from hyperquant.planning.plan import Plan


def export_key(
    plan: Plan,
    identify: Callable[[Checkpoint], str] = identity,
    identify_text: Callable[[Path], str] = cache.file_digest,
) -> str:
    """Returns a digest of all that the plan's export and its measurements depend on. Sweeps store it."""
    request = plan.request_as_given
    recipe = request.recipe

    file_digests = []
    for text in (recipe.calibration.dataset, recipe.evaluation.text, recipe.evaluation.perplexity):
        # A calibration text that the job does not read need not be there.
        if text and Path(text).is_absolute() and Path(text).is_file():
            file_digests.append(identify_text(Path(text)))
    if request.task_dir and recipe.evaluation.tasks:
        file_digests += cache.task_code_digests(absolute(request.task_dir))

    settings = [recipe.model_dump(mode="json"), request.engine, request.tp, request.engine_args]
    if recipe.goal:
        # What meets a goal depends on the GPU.
        settings += [request.gpu.model_dump(mode="json"), request.context, request.allow_emulated]
    return cache.digest([settings, identify(plan.source), file_digests])


def job_key(plan: Plan) -> str:
    """Returns a digest that is the same only for the same command, files and libraries."""
    key = export_key(plan, identify_text=content_digest)
    return cache.digest([key, plan.request.gpu.name, plan.request.context, cache.versions()])
