"""How much of each metric the export keeps, from both models' scores sample by sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from hyperquant.core.result import Recovery
from hyperquant.evaluate import intervals

_DRAWS = 4000
_DRAWS_OF_A_SLOW_METRIC = 200
# lm-eval's aggregations that are a function of one sum over another, by name. Those resample quickly.
_OF_A_RATIO: dict[str, Callable[[float], float]] = {
    "mean": float,
    "agg_inst_level_acc": float,
    "perplexity": lambda ratio: math.exp(min(-ratio, 700)),
    "weighted_perplexity": lambda ratio: math.exp(min(-ratio, 700)),
    "bits_per_byte": lambda ratio: -ratio / math.log(2),
}


@dataclass(frozen=True)
class Metric:
    task: str
    name: str
    filter: str
    aggregate: Callable[[list[Any]], float]
    higher_is_better: bool


def recover(metric: Metric, source: Sequence[Any], export: Sequence[Any]) -> Recovery:
    """`source` and `export` hold the same samples' scores, in the same order."""
    source_score, export_score = _scorer(metric, source), _scorer(metric, export)

    def ratio(indices: Any) -> float | None:
        top, bottom = export_score(indices), source_score(indices)
        top, bottom = (top, bottom) if metric.higher_is_better else (bottom, top)
        return top / bottom if bottom > 0 else None

    everything = numpy.arange(len(source))
    kind = metric.aggregate.__name__
    # A share of a score that can be negative, such as a difference of two BLEUs, means nothing.
    is_signed = kind == "mean" and min(*source, *export) < 0
    recovery = None if is_signed else ratio(everything)
    lost, gained, both = _flips(metric, source, export)
    interval = None
    if recovery is not None and kind == "mean" and both is not None:
        assert lost is not None
        assert gained is not None
        interval = intervals.ratio_of_shares(both, gained, lost)
    elif recovery is not None:
        interval = intervals.bootstrap(ratio, len(source), _DRAWS if kind in _OF_A_RATIO else _DRAWS_OF_A_SLOW_METRIC)
    return Recovery(
        task=metric.task,
        metric=metric.name,
        filter=metric.filter,
        higher_is_better=metric.higher_is_better,
        samples=len(source),
        source=source_score(everything),
        quantized=export_score(everything),
        recovery_percent=None if recovery is None else 100 * recovery,
        interval_percent=interval and (100 * interval[0], 100 * interval[1]),
        lost=lost,
        gained=gained,
    )


def _scorer(metric: Metric, scores: Sequence[Any]) -> Callable[[Any], float]:
    kind = metric.aggregate.__name__
    if kind not in _OF_A_RATIO:
        return lambda indices: float(metric.aggregate([scores[index] for index in indices]))
    if kind == "agg_inst_level_acc":
        scores = [(sum(answers), len(answers)) for answers in scores]
    tops, bottoms = numpy.array([s if isinstance(s, list | tuple) else (s, 1) for s in scores], dtype=float).T
    return lambda indices: _OF_A_RATIO[kind](tops[indices].sum() / bottoms[indices].sum())


def _flips(metric: Metric, source: Sequence[Any], export: Sequence[Any]) -> tuple[int | None, int | None, int | None]:
    """For right-or-wrong answers: how many turned wrong, how many turned right, and how many score in both."""
    kind = metric.aggregate.__name__
    if kind == "agg_inst_level_acc":
        source, export = ([answer for answers in scores for answer in answers] for scores in (source, export))
    elif kind != "mean" or not {*source, *export} <= {0, 1}:
        return None, None, None
    pairs = list(zip(map(bool, source), map(bool, export), strict=True))
    down, up = pairs.count((True, False)), pairs.count((False, True))
    return (*((down, up) if metric.higher_is_better else (up, down)), pairs.count((True, True)))
