"""The samples that a job's algorithms learn from: the calibration text, and what is added to it."""

from itertools import cycle

from hyperquant.core.private import GENERAL
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.text.sources import Corpus, TextSource
from hyperquant.text.tokens import Sample, in_equal_windows

_OPENINGS_FOR_A_WINDOW = 4
_TOKENS_IN_AN_OPENING = 4


def windows(context: JobContext, plan: Plan, samples: list[Sample]) -> list[Sample]:
    """The text's samples and the recipe's `general_samples`, all in one length if an algorithm learns from them."""
    calibration = plan.recipe.calibration
    if not plan.needs_calibration:
        return []
    if calibration.added_samples:
        choice = calibration.model_copy(update={"samples": calibration.added_samples})
        samples = samples + context.text(Corpus(TextSource("calibration", GENERAL, choice))).samples
    return in_equal_windows(samples) if plan.learns_from_text else samples


def openings(context: JobContext, plan: Plan, windows: list[Sample]) -> list[Sample]:
    """Very short samples with many different first tokens, if the plan `guards_sinks`.

    The few tokens that only just become sinks are the ones that rounding tips over, and a window seldom starts with
    one. The tokens after the first are there to attend to it, so that it has a gradient.
    """
    if not plan.guards_sinks or len(windows[0]) <= _TOKENS_IN_AN_OPENING:
        return []
    openers = context.openers(windows)[: _OPENINGS_FOR_A_WINDOW * len(windows)]
    return [[first, *window[1:_TOKENS_IN_AN_OPENING]] for first, window in zip(openers, cycle(windows))]
