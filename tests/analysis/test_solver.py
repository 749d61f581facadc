"""The choice of a scheme for each layer, given the costs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from plans import search_plan_of

from hyperquant.analysis.search import Solver


@pytest.fixture(scope="module")
def few_choices(model):
    return search_plan_of(model(num_hidden_layers=1), "recipe.goal.schemes=[ptpc_fp8,uint4_wo_32,mxfp4]").choices


@pytest.mark.slow
@given(st.randoms(use_true_random=True), st.floats(1, 2.5))
def test_the_solver_finds_what_trying_everything_finds(few_choices, randomness, room):
    choices = few_choices
    costs = {
        x.name: {name: randomness.random() for name in choices.schemes} for d in choices.decisions for x in d.layers
    }
    solver, most = Solver(choices, costs), int(room * choices.bytes_of(choices.smallest))
    every = [p for p in itertools.product(*(d.options for d in choices.decisions)) if any(o.scheme for o in p)]
    best = min(solver.kl_of(picks) for picks in every if choices.bytes_of(picks) <= most)
    assert solver.kl_of(solver.most_faithful(most)) == pytest.approx(best, rel=1e-3)
    least = min(choices.bytes_of(picks) for picks in every if solver.kl_of(picks) <= 1.2 * best)
    assert choices.bytes_of(solver.smallest(1.2 * best, None)) == pytest.approx(least, rel=2e-3)
