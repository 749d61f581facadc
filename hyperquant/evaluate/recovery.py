"""How much of each metric the export keeps, from both models' scores sample by sample."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy

from hyperquant.core.measurements import Recovery
from hyperquant.evaluate import intervals

_DRAWS = 4000
_DRAWS_OF_A_SLOW_METRIC = 200
# lm-eval's aggregations that are a function of one sum over another, by name. Those resample quickly.
_RATIOS_OF_SUMS = ("mean", "agg_inst_level_acc", "perplexity", "weighted_perplexity", "bits_per_byte")
_MAX_LOSS = 700  # The exponential of much more overflows a float.


@dataclass(frozen=True)
class Metric:
    """One of a task's metrics. `aggregate` turns the scores of many samples into one figure."""

    task: str
    name: str
    filter: str
    aggregate: Callable[[list[Any]], float]
    higher_is_better: bool

    @property
    def aggregation(self) -> str:
        """The name by which lm-eval knows `aggregate`."""
        return self.aggregate.__name__


class _Flips(NamedTuple):
    """Of right-or-wrong answers: how many the export made worse, how many better, and how many score in both."""

    lost: int
    gained: int
    both: int


def recover(metric: Metric, source: Sequence[Any], export: Sequence[Any]) -> Recovery:
    """Returns how much of the metric the export keeps, with a 95% interval.

    `source` and `export` hold the same samples' scores, in the same order.
    """
    source_score = _scorer(metric, source)
    export_score = _scorer(metric, export)

    def ratio(indices: Any) -> float | None:
        top = export_score(indices)
        bottom = source_score(indices)
        if not metric.higher_is_better:
            top, bottom = bottom, top
            # No score could be better than none at all.
            if bottom == 0:
                return 1
        if bottom > 0:
            return top / bottom
        return None

    all_samples = numpy.arange(len(source))
    # A share of a score that can be negative, such as a difference of two BLEUs, means nothing.
    is_signed = metric.aggregation == "mean" and min(*source, *export) < 0
    recovery = None if is_signed else ratio(all_samples)
    flips = _flips(metric, source, export)

    interval: intervals.Interval | None
    if recovery is None:
        interval = None
    elif not metric.higher_is_better and export_score(all_samples) == 0:
        interval = (1, 1)
    elif flips and metric.aggregation == "mean":
        interval = intervals.ratio_of_shares(flips.both, flips.gained, flips.lost)
    else:
        draws = _DRAWS if metric.aggregation in _RATIOS_OF_SUMS else _DRAWS_OF_A_SLOW_METRIC
        interval = intervals.bootstrap(ratio, len(source), draws)

    return Recovery(
        task=metric.task,
        metric=metric.name,
        filter=metric.filter,
        higher_is_better=metric.higher_is_better,
        samples=len(source),
        source=source_score(all_samples),
        quantized=export_score(all_samples),
        recovery_percent=None if recovery is None else 100 * recovery,
        interval_percent=(100 * interval[0], 100 * interval[1]) if interval else None,
        lost=flips.lost if flips else None,
        gained=flips.gained if flips else None,
    )


def perplexity_of(loss: float) -> float:
    """Returns the perplexity for a mean loss in nats."""
    return math.exp(min(loss, _MAX_LOSS))


def _scorer(metric: Metric, scores: Sequence[Any]) -> Callable[[Any], float]:
    """Returns a function that gives the metric over the samples with the given indices."""
    if metric.aggregation not in _RATIOS_OF_SUMS:
        return lambda indices: float(metric.aggregate([scores[index] for index in indices]))

    fractions: list[Sequence[float]] = []
    for score in scores:
        if metric.aggregation == "agg_inst_level_acc":
            fractions.append((sum(score), len(score)))  # A sample has several answers.
        elif isinstance(score, list | tuple):
            fractions.append(score)  # It comes with its weight, such as its number of words.
        else:
            fractions.append((score, 1))
    tops, bottoms = numpy.array(fractions, dtype=float).T

    def from_sums(indices: Any) -> float:
        mean = float(tops[indices].sum() / bottoms[indices].sum())
        if metric.aggregation in ("perplexity", "weighted_perplexity"):
            return perplexity_of(-mean)
        if metric.aggregation == "bits_per_byte":
            return -mean / math.log(2)
        return mean

    return from_sums


def _flips(metric: Metric, source: Sequence[Any], export: Sequence[Any]) -> _Flips | None:
    """Counts the answers that changed, or returns None if the scores are not right-or-wrong answers."""
    if metric.aggregation == "agg_inst_level_acc":
        source = list(chain.from_iterable(source))
        export = list(chain.from_iterable(export))
    elif metric.aggregation != "mean" or not {*source, *export} <= {0, 1}:
        return None

    outcomes = Counter(zip(map(bool, source), map(bool, export), strict=True))
    only_source, only_export, both = outcomes[True, False], outcomes[False, True], outcomes[True, True]
    if metric.higher_is_better:
        return _Flips(lost=only_source, gained=only_export, both=both)
    return _Flips(lost=only_export, gained=only_source, both=both)
