"""95% intervals: for two models' scores on the same samples, and for a mean over samples' tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray
from scipy import special

_Z = 1.959964
Interval = tuple[float, float]


def ratio_of_shares(both: int, only_top: int, only_bottom: int) -> Interval:
    """Returns the interval for right-or-wrong answers: Bonett and Price's (2006), built from two Wilson intervals.

    The arguments count the samples that both models get right, only the numerator's, and only the denominator's.
    Unlike a bootstrap, it does not shrink to a point when a small sample happens to have no flips.
    """
    total = both + only_top + only_bottom
    top = both + only_top
    bottom = both + only_bottom
    # The two shares are correlated, so each one's interval is narrowed to match the ratio's standard error.
    ratio_error = math.sqrt((only_top + only_bottom + 2) / ((top + 1) * (bottom + 1)))
    z_score = _Z * ratio_error / (_log_share_error(top, total) + _log_share_error(bottom, total))

    top_low, top_high = _wilson(top, total, z_score)
    bottom_low, bottom_high = _wilson(bottom, total, z_score)
    return max(0, top_low / bottom_high), top_high / bottom_low


def difference_of_shares(only_first: int, only_second: int, total: int) -> Interval:
    """Returns the interval for the first of two paired shares less the second: Bonett and Price's (2012).

    The arguments count the samples that are in only the one or the other, and all samples.
    """
    first, second = (only_first + 1) / (total + 2), (only_second + 1) / (total + 2)
    half_width = _Z * math.sqrt((first + second - (first - second) ** 2) / (total + 2))
    return max(first - second - half_width, -1), min(first - second + half_width, 1)


def _log_share_error(count: int, total: int) -> float:
    """Returns the standard error of the logarithm of a share."""
    return math.sqrt((1 - (count + 1) / (total + 2)) / (count + 1))


def _wilson(count: int, total: int, z_score: float) -> Interval:
    """Returns Wilson's interval without its denominator, which cancels in the ratio."""
    centre = 2 * count + z_score * z_score
    half_width = z_score * math.sqrt(z_score * z_score + 4 * count * (1 - count / total))
    return centre - half_width, centre + half_width


def bootstrap(ratio_of: Callable[[NDArray[numpy.intp]], float | None], count: int, draws: int) -> Interval | None:
    """Returns the interval for any other metric, from `draws` resamplings of `count` samples, or None if unbounded.

    `ratio_of` gives the ratio on the samples with these indices, or None where it is undefined.
    """
    if count < 2:
        return None
    randomness = numpy.random.default_rng(0)
    drawn = [ratio_of(randomness.integers(count, size=count)) for _ in range(draws)]
    ratios = [math.inf if ratio is None else ratio for ratio in drawn]

    # Plain percentiles are too narrow for a small sample, as z is where t is called for.
    t_score = special.stdtrit(count - 1, 0.025)
    tail = float(special.ndtr(t_score * math.sqrt(count / (count - 1))))
    low, high = numpy.quantile(ratios, [tail, 1 - tail], method="nearest")
    if not math.isfinite(high):
        return None
    return float(low), float(high)


@dataclass(frozen=True)
class SampleSums:
    """For each sample, the sum of a figure that is never negative, and the number of tokens that it is over."""

    totals: NDArray[numpy.float64]
    tokens: NDArray[numpy.int64]

    @classmethod
    def of(cls, samples: list[NDArray[numpy.float64]]) -> "SampleSums":
        """Takes the figure at each token of each sample. Samples without tokens are left out."""
        samples = list(filter(len, samples))
        return cls(numpy.array(list(map(numpy.sum, samples))), numpy.array(list(map(len, samples))))

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.tokens.sum())

    @property
    def squared_deviations(self) -> float:
        """How far the samples lie from their mean, relative to it. A longer sample counts for more."""
        if self.mean <= 0:
            return 0
        deviations = (self.totals / self.mean - self.tokens) / self.tokens.mean()
        return float(numpy.square(deviations).sum())


def means_of_samples(groups: list[SampleSums]) -> list[Interval | None]:
    """Returns Student's interval for the logarithm of each group's mean, or None where no group has two samples.

    The tokens of a sample are alike, so samples are what is counted. Two or three say little about their own spread, so
    a group is taken to vary at least as much as all groups do together.
    """
    freedom = sum(len(group.totals) - 1 for group in groups)
    if freedom == 0:
        return [None] * len(groups)
    pooled_variance = sum(group.squared_deviations for group in groups) / freedom
    t_score = float(special.stdtrit(freedom, 0.975))
    intervals: list[Interval | None] = []
    for group in groups:
        count = len(group.totals)
        variance = max(pooled_variance, group.squared_deviations / max(count - 1, 1))
        factor = math.exp(t_score * math.sqrt(variance / count))
        mean = max(group.mean, 0)
        intervals.append((mean / factor, mean * factor))
    return intervals
