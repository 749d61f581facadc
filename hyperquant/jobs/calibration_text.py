"""What a job adds to its calibration text: samples of the built-in text, and short ones that guard the sinks."""

from itertools import cycle

from hyperquant.core.private import GENERAL
from hyperquant.runtime.context import JobContext
from hyperquant.text.sources import Corpus, TextSource
from hyperquant.text.tokens import Sample

_SINK_SAMPLES_FOR_A_WINDOW = 4
_TOKENS_IN_A_SINK_SAMPLE = 4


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
    one. The tokens after the first are there to attend to it, so that it has a gradient.
    """
    if len(windows[0]) <= _TOKENS_IN_A_SINK_SAMPLE:
        return []
    openers = context.openers(windows)[: _SINK_SAMPLES_FOR_A_WINDOW * len(windows)]
    return [[first, *window[1:_TOKENS_IN_A_SINK_SAMPLE]] for first, window in zip(openers, cycle(windows))]
