"""Judges whether a job's calibration text can be learnt from, and adds built-in samples and those that guard sinks."""

from itertools import cycle
from typing import Any

from hyperquant.config.catalog import declarations
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.private import BUILT_IN_TEXTS, GENERAL
from hyperquant.core.progress import Progress
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.text.openers import MOST_OPENERS
from hyperquant.text.sources import Corpus, TextSource
from hyperquant.text.tokens import Sample, in_equal_windows
from hyperquant.text.variety import least_variety, repeated_share, variety

_FEW_TOKENS = 128
_MOSTLY_REPEATS = 0.7
_OPENERS_FOR_A_WINDOW = 8
_TOKENS_IN_A_SINK_SAMPLE = 4


def require_useful_text(plan: Plan, samples: list[Sample], tokenizer: Any, progress: Progress) -> None:
    """Raises RequestError if calibrating on these samples could do more harm than good, and warns if they are thin."""
    if plan.learns_from_text:
        samples = in_equal_windows(samples)
    needed = least_variety(tokenizer)
    found = variety(samples, tokenizer, needed)
    if found < needed:
        message = (
            f"It is too uniform or too short to calibrate on: the different tokens with a letter that make up nine "
            f"tenths of it number {found}, and {needed} are needed."
        )
        raise RequestError(Problem("recipe.calibration.dataset", message, _advice(plan)))

    # Such text still does better than none, so it is used.
    tokens = sum(map(len, samples))
    repeated = repeated_share(samples)
    if tokens < _FEW_TOKENS:
        fault = f"The calibration text has only {tokens} tokens."
    elif repeated > _MOSTLY_REPEATS:
        fault = f"{repeated:.0%} of the calibration text repeats earlier passages."
    else:
        return
    progress.warn(" ".join([fault, *_what_rests_on_text(plan), _advice(plan)]))


def _what_rests_on_text(plan: Plan) -> list[str]:
    sentences = []
    if plan.learns_from_text:
        learners = [name for name in plan.recipe.algorithm if declarations()[name].needs_text]
        sentences.append(f"Expect less gain from {', '.join(learners)}.")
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
    if plan.recipe.calibration.dataset in BUILT_IN_TEXTS:
        return f"Raise {amount}, or set recipe.calibration.dataset to varied text."
    return f"Set recipe.calibration.dataset to general or to varied text, and see that {amount} take enough of it."


def with_general_samples(context: JobContext, samples: list[Sample]) -> list[Sample]:
    """Returns the text's samples, and then the recipe's `general_samples`, which are as long as the longest of them."""
    calibration = context.plan.recipe.calibration
    if not calibration.added_samples:
        return samples
    choice = calibration.model_copy(update={"samples": calibration.added_samples, "seq_len": max(map(len, samples))})
    return samples + context.text(Corpus(TextSource("calibration", GENERAL, choice))).samples


def sink_samples(context: JobContext, windows: list[Sample]) -> list[Sample]:
    """Returns very short samples with many different first tokens.

    The few tokens that only just become sinks are the ones that rounding tips over, and a window seldom starts with
    one. Each is a sample by itself, since an expert gets its tokens without their positions and only there knows which
    are first. Up to half also start a sample with a few more tokens, which attend to the first and give it a gradient.
    """
    if len(windows[0]) <= _TOKENS_IN_A_SINK_SAMPLE:
        return []
    most = min(MOST_OPENERS, _OPENERS_FOR_A_WINDOW * len(windows))
    openers = context.openers(windows, most)
    starts = zip(openers[: most // 2], cycle(windows))
    followed = [[first, *window[1:_TOKENS_IN_A_SINK_SAMPLE]] for first, window in starts]
    return followed + [[first] for first in openers]
