"""What can be done with a model that there is no code to run: its weights can be rounded and verified, and no more."""

from collections.abc import Iterator
from importlib import metadata

from hyperquant.core.errors import Problem
from hyperquant.model.architecture import TRUST_THE_CODE, has_usable_code
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.plan import Plan


def warnings(plan: Plan) -> Iterator[str]:
    """Yields a warning if the model cannot be run, which says what is therefore not known of its export."""
    source = plan.source
    if not plan.can_run:
        of_engines = "" if source.family else ", and no engine was checked with this model"
        cause, remedy = _cause_and_remedy(source)
        yield (
            f"{cause}, so the job goes by the tensors alone. It verifies the export's weights, but fidelity "
            f"is not measured{of_engines}. {remedy}"
        )


def mistakes(plan: Plan) -> Iterator[Problem]:
    """Yields a problem for each part of the plan that would have to run a model that cannot be run."""
    if plan.can_run:
        return

    recipe, source = plan.recipe, plan.source
    if not recipe.format.in_our_schemes:
        yield needs_a_model("recipe", source, "Use a recipe such as ptpc_fp8 or mxfp4.")
    elif plan.algorithms:
        yield needs_a_model("recipe.algorithm", source, "Set 'recipe.algorithm=[]'.")
    elif plan.needs_calibration:
        yield needs_a_model("recipe.scheme", source, "Use a recipe with no calibration, such as ptpc_fp8 or mxfp4.")
    for key, nothing in (("tasks", "[]"), ("perplexity", "null"), ("max_kl", "null"), ("answers", "false")):
        if getattr(recipe.evaluation, key):
            yield needs_a_model(f"recipe.evaluation.{key}", source, f"Set 'recipe.evaluation.{key}={nothing}'.")


def needs_a_model(key: str, source: Checkpoint, fix: str) -> Problem:
    """The problem with a key for which the job would have to run this model."""
    cause, remedy = _cause_and_remedy(source)
    return Problem(key, f"It runs the model, but {cause}.", f"{fix} {remedy}")


def _cause_and_remedy(source: Checkpoint) -> tuple[str, str]:
    if has_usable_code(source):
        return f"{source.name} needs its own Python code to run", f"To run it: {TRUST_THE_CODE}"
    cause = f"transformers {metadata.version('transformers')} has no model of the type {source.model_type}"
    return cause, "A newer transformers may have it: `pip install --upgrade transformers`."
