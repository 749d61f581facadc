"""Recovery, its interval and the gate."""

import math

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api import metrics

from hyperquant.evaluate import gate
from hyperquant.evaluate.recovery import Metric, recover

ACCURACY = Metric("task", "acc", "none", metrics.mean, True)
PERPLEXITY = Metric("task", "word_perplexity", "none", metrics.weighted_perplexity, False)


def answers(both, lost, gained, neither):
    return [1] * (both + lost) + [0] * (gained + neither), [1] * both + [0] * lost + [1] * gained + [0] * neither


def test_flips_and_recovery():
    row = recover(ACCURACY, *answers(both=1090, lost=39, gained=25, neither=165))
    assert (row.lost, row.gained, row.samples) == (39, 25, 1319)
    assert (row.source, row.recovery_percent) == pytest.approx((1129 / 1319, 100 * 1115 / 1129))
    assert row.interval_percent[0] < row.recovery_percent < 100 < row.interval_percent[1]


def test_lower_is_better_turns_the_ratio_round():
    source, export = [(-20.0, 10)] * 5, [(-21.0, 10)] * 5
    row = recover(PERPLEXITY, source, export)
    assert (row.source, row.quantized) == pytest.approx((math.exp(2), math.exp(2.1)))
    assert row.recovery_percent == pytest.approx(100 * math.exp(-0.1))
    assert row.lost is None


def test_instruction_level_answers_are_counted_one_by_one():
    def agg_inst_level_acc(items):
        raise AssertionError("the quick path should be taken")

    row = recover(Metric("ifeval", "inst", "none", agg_inst_level_acc, True), [[1, 1], [1]], [[1, 0], [1]])
    assert (row.source, row.quantized, row.lost, row.gained) == (1, pytest.approx(2 / 3), 1, 0)


@pytest.mark.parametrize("scores", [([0, 0], [0, 1]), ([-1.5, 2.0], [0.5, 0.1])])
def test_recovery_of_zero_or_of_a_signed_score_is_undefined(scores):
    row = gate.judged(recover(ACCURACY, *scores), 0.03)
    assert (row.recovery_percent, row.verdict, row.missed) == (None, "unsure", False)


@pytest.mark.parametrize(
    ("counts", "verdict", "missed"),
    [
        ((8, 0, 0, 2), "unsure", False),
        ((8, 1, 0, 2), "unsure", True),
        ((800, 5, 5, 200), "kept", False),
        ((800, 90, 5, 200), "lost", True),
        ((97, 3, 0, 0), "unsure", False),
    ],
)
def test_the_gate_says_when_the_sample_is_too_small(counts, verdict, missed):
    row = gate.judged(recover(ACCURACY, *answers(*counts)), 0.03)
    assert (row.verdict, row.missed) == (verdict, missed)


@given(st.integers(0, 50), st.integers(1, 50), st.integers(0, 50))
def test_the_interval_holds_the_estimate(both, lost, gained):
    row = recover(ACCURACY, *answers(both, lost, gained, 3))
    assert row.interval_percent[0] - 1e-9 <= row.recovery_percent <= row.interval_percent[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "chances"),
    [(1319, (0.826, 0.03, 0.019, 0.125)), (200, (0.4, 0.06, 0.04, 0.5)), (60, (0.6, 0.12, 0.08, 0.2))],
)
def test_the_interval_for_answers_covers_the_truth_95_times_in_100(count, chances):
    truth = 100 * (chances[0] + chances[2]) / (chances[0] + chances[1])
    draws = numpy.random.default_rng(0).multinomial(count, chances, size=1500)
    found = [recover(ACCURACY, *answers(*draw)).interval_percent for draw in draws.tolist()]
    coverage = numpy.mean([low <= truth <= high for low, high in found])
    print(f"coverage {coverage:.3f}")
    assert 0.935 <= coverage <= 0.97


@pytest.mark.slow
@pytest.mark.long
def test_the_interval_for_perplexity_covers_the_truth_95_times_in_100():
    randomness, covered = numpy.random.default_rng(0), []
    for _ in range(200):
        lengths = randomness.integers(50, 400, size=40)
        source = -lengths * randomness.normal(3, 0.5, size=40)
        export = source - lengths * randomness.normal(0.03, 0.02, size=40)
        scores = (list(zip(side, lengths, strict=True)) for side in (source, export))
        low, high = recover(PERPLEXITY, *scores).interval_percent
        covered.append(low <= 100 * math.exp(-0.03) <= high)
    print(f"coverage {numpy.mean(covered):.3f}")
    assert 0.92 <= numpy.mean(covered) <= 0.98


@pytest.mark.parametrize(("count", "verdict"), [(29, "unsure"), (30, "kept")])
def test_a_bootstrap_on_few_samples_proves_nothing_however_narrow_it_is(count, verdict):
    scores = [(-20.0, 10)] * count
    assert gate.judged(recover(PERPLEXITY, scores, scores), 0.03).verdict == verdict


@pytest.mark.parametrize("source", [[0] * 20, [0] * 19 + [1]])
def test_a_rate_of_errors_that_is_zero_in_the_export_is_kept(source):
    row = recover(Metric("task", "toxic", "none", metrics.mean, False), source, [0] * 20)
    assert (row.recovery_percent, row.interval_percent) == (100, (100, 100))
    assert recover(Metric("task", "toxic", "none", metrics.mean, False), [0] * 20, [1] * 20).recovery_percent == 0
