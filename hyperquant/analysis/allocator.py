"""Decides where to spend bytes: a multiple-choice knapsack, which HiGHS solves."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy
from scipy import optimize, sparse

_GAP = 1e-4
_SECONDS = 30


class Cost(NamedTuple):
    """What one option of a decision adds to a model."""

    bytes: float
    kl: float
    is_wanted: bool
    """At least one option that is picked must be."""


def allocate(
    decisions: Sequence[Sequence[Cost]], kl_per_byte: float, most_kl: float = math.inf, most_bytes: float = math.inf
) -> list[int] | None:
    """Returns the number of the option to pick in each decision, or None if no picks are within the limits.

    The picks have the least sum of their KL divergence and of their bytes, which are priced at `kl_per_byte`. At an
    infinite price they are the smallest, and the KL divergence only breaks ties.
    """
    sizes, kl, wanted = numpy.array([option for options in decisions for option in options], dtype=float).T
    # Both are scaled to a total of about 1000, since the solver's tolerances are absolute.
    kl_unit, byte_unit = (abs(values).sum() / 1000 or 1 for values in (kl, sizes))
    objective = sizes / byte_unit + 1e-3 * kl / kl_unit
    if math.isfinite(kl_per_byte):
        objective = (kl + kl_per_byte * sizes) / kl_unit

    # Each option is a variable that is 1 if it is picked. A decision's row has a 1 for each of its options.
    starts = [0, *accumulate(map(len, decisions))]
    one_each = sparse.csr_array((numpy.ones(len(kl)), range(len(kl)), starts))
    rules = [
        optimize.LinearConstraint(one_each, 1, 1),
        optimize.LinearConstraint(wanted, lb=1),
        optimize.LinearConstraint(kl / kl_unit, ub=most_kl / kl_unit),
        optimize.LinearConstraint(sizes / byte_unit, ub=most_bytes / byte_unit),
    ]
    options = {"mip_rel_gap": _GAP, "time_limit": _SECONDS}
    found = optimize.milp(objective, integrality=1, bounds=(0, 1), constraints=rules, options=options)
    if found.x is None:
        return None
    return [int(taken.argmax()) for taken in numpy.split(found.x, starts[1:-1])]
