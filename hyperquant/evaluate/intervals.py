"""Paired 95% intervals for a ratio of two models' scores on the same samples."""

import math
from collections.abc import Callable

import numpy
from numpy.typing import NDArray
from scipy import special

_Z = 1.959964
Interval = tuple[float, float]


def ratio_of_shares(both: int, only_top: int, only_bottom: int) -> Interval:
    """For right-or-wrong answers: Bonett and Price's interval (2006), built from two Wilson intervals.

    Unlike a bootstrap, it does not shrink to a point when a small sample happens to have no flips.
    """
    total, top, bottom = both + only_top + only_bottom, both + only_top, both + only_bottom
    spread = math.sqrt((only_top + only_bottom + 2) / ((top + 1) * (bottom + 1)))
    z = _Z * spread / sum(math.sqrt((1 - (count + 1) / (total + 2)) / (count + 1)) for count in (top, bottom))

    def wilson(count: int) -> Interval:
        half = z * math.sqrt(z * z + 4 * count * (1 - count / total))
        return 2 * count + z * z - half, 2 * count + z * z + half

    (top_low, top_high), (bottom_low, bottom_high) = wilson(top), wilson(bottom)
    return max(0, top_low / bottom_high), top_high / bottom_low


def bootstrap(ratio_of: Callable[[NDArray[numpy.intp]], float | None], count: int, draws: int) -> Interval | None:
    """For any other metric: `ratio_of` gives the ratio on the samples with these indices."""
    if count < 2:
        return None
    randomness = numpy.random.default_rng(0)
    ratios = [ratio_of(randomness.integers(count, size=count)) for _ in range(draws)]
    # Plain percentiles are too narrow for a small sample, as z is where t is called for.
    tail = float(special.ndtr(special.stdtrit(count - 1, 0.025) * math.sqrt(count / (count - 1))))
    values = [math.inf if ratio is None else ratio for ratio in ratios]
    low, high = numpy.quantile(values, [tail, 1 - tail], method="nearest")
    return (float(low), float(high)) if math.isfinite(high) else None
