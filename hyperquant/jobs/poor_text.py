"""Warns of calibration text that is too little or too uniform, and leaves out the algorithms that it would mislead."""

from dataclasses import replace
from typing import Any

from hyperquant.config.schema import Request
from hyperquant.jobs.job import Job
from hyperquant.planning.plan import Plan
from hyperquant.text.sources import GENERAL, SELF
from hyperquant.text.tokens import Sample, in_equal_windows
from hyperquant.text.variety import least_variety, repeated_share, variety

_FEW_TOKENS = 128
_MOSTLY_REPEATS = 0.7


def plan_for_text(job: Job, plan: Plan, samples: list[Sample], tokenizer: Any) -> Plan:
    """Returns the plan to carry out with these calibration samples, and warns if they are poor.

    An algorithm that is left out also leaves the job's recipe, so that the run's files say what was done.
    """
    if plan.learns_from_text:
        samples = in_equal_windows(samples)
    needed = least_variety(tokenizer)
    found = variety(samples, tokenizer, needed)
    if found >= needed:
        _warn_if_thin(job, plan, samples)
        return plan

    sentences = [
        f"The calibration text is too uniform or too short: the different tokens with a letter that make up nine "
        f"tenths of it number {found}, and {needed} are needed."
    ]
    misled = _learning_algorithms(plan)
    if misled:
        sentences.append(f"Left out, since the result could be worse than plain rounding: {', '.join(misled)}.")
        job.request = _without(misled, job.request)
        plan = replace(plan, request=_without(misled, plan.request))
        if plan.choices:
            plan = replace(plan, choices=replace(plan.choices, request=_without(misled, plan.choices.request)))
    job.progress.warn(" ".join([*sentences, *_what_rests_on_text(plan), _advice(plan)]))
    return plan


def _warn_if_thin(job: Job, plan: Plan, samples: list[Sample]) -> None:
    """Such text still does better than none, so it is used."""
    tokens = sum(map(len, samples))
    repeated = repeated_share(samples)
    if tokens < _FEW_TOKENS:
        fault = f"The calibration text has only {tokens} tokens."
    elif repeated > _MOSTLY_REPEATS:
        fault = f"{repeated:.0%} of the calibration text repeats earlier passages."
    else:
        return
    job.progress.warn(" ".join([fault, *_what_rests_on_text(plan), _advice(plan)]))


def _learning_algorithms(plan: Plan) -> list[str]:
    """Those that learn from the text, and those that only prepare for one that does."""
    declarations = plan.capabilities.algorithms
    names = []
    for name in plan.recipe.algorithm:
        learner = declarations[name].needs_algorithm or name
        if declarations[learner].needs_text:
            names.append(name)
    return names


def _without(algorithms: list[str], request: Request) -> Request:
    kept = tuple(name for name in request.recipe.algorithm if name not in algorithms)
    return request.model_copy(update={"recipe": request.recipe.model_copy(update={"algorithm": kept})})


def _what_rests_on_text(plan: Plan) -> list[str]:
    sentences = []
    if plan.learns_from_text:
        sentences.append(f"Expect less gain from {', '.join(_learning_algorithms(plan))}.")
    if plan.needs_ranges:
        sentences.append("The static scales come from it, so they may clip the activations of other text.")
    # A format needs text for nothing else.
    if plan.format_rules.needs_calibration(plan) and not sentences:
        sentences.append("The importance matrix comes from it, so it may favour the wrong weights.")
    if plan.choices:
        sentences.append("The search measures sensitivity on it, so it may protect the wrong layers.")
    return sentences


def _advice(plan: Plan) -> str:
    amount = "recipe.calibration.samples and recipe.calibration.seq_len"
    if plan.recipe.calibration.dataset in (GENERAL, SELF):
        return f"Raise {amount}, or set recipe.calibration.dataset to varied text."
    return f"Set recipe.calibration.dataset to general or to varied text, and see that {amount} take enough of it."
