"""Picks one option for each decision: a multiple-choice knapsack, solved by HiGHS."""

import numpy
from scipy import optimize, sparse

from hyperquant.jobs.search.sensitivity import Costs
from hyperquant.planning.choices import Choices, Option, Picks

_GAP = 1e-4
_SECONDS = 30
_POINTS = 24


class Solver:
    def __init__(self, choices: Choices, costs: Costs) -> None:
        self._choices, self._costs = choices, costs
        self._options = [option for decision in choices.decisions for option in decision.options]
        # Both are scaled to about 1, since the solver's tolerances are absolute.
        self._kl_unit = self.kl_of(choices.smallest) or 1
        self._byte_unit = sum(option.bytes for option in choices.smallest) / 1000
        self._kl = numpy.array([1000 * self.kl_of([option]) / self._kl_unit for option in self._options])
        self._bytes = numpy.array([option.bytes / self._byte_unit for option in self._options])
        owners = [number for number, decision in enumerate(choices.decisions) for _ in decision.options]
        one_each = sparse.csr_array((numpy.ones(len(owners)), (owners, range(len(owners)))))
        self._rules = [
            optimize.LinearConstraint(one_each, 1, 1),
            # Or it would be no quantized model.
            optimize.LinearConstraint([option.scheme is not None for option in self._options], lb=1),
        ]

    def kl_of(self, picks: Picks) -> float:
        return sum(self._costs[layer.name][kind] for option in picks for layer, kind in option.types.items())

    def most_faithful(self, most_bytes: int | None) -> Picks:
        return self._solve(self._kl, None, most_bytes) or self._choices.smallest

    def smallest(self, most_kl: float, most_bytes: int | None) -> Picks:
        """Or the most faithful, if none is faithful enough."""
        return self._solve(self._bytes + 1e-3 * self._kl, most_kl, most_bytes) or self.most_faithful(most_bytes)

    def frontier(self) -> list[Picks]:
        """Closer together at the small end, where the error falls fast."""
        least, most = map(self._choices.bytes_of, (self._choices.smallest, self.most_faithful(None)))
        return [self.most_faithful(int(least + (most - least) * (n / _POINTS) ** 2)) for n in range(_POINTS + 1)]

    def _solve(self, objective: object, most_kl: float | None, most_bytes: int | None) -> list[Option] | None:
        rules = list(self._rules)
        if most_kl is not None:
            rules.append(optimize.LinearConstraint(self._kl, ub=1000 * most_kl / self._kl_unit))
        if most_bytes is not None:
            rules.append(
                optimize.LinearConstraint(self._bytes, ub=(most_bytes - self._choices.other_bytes) / self._byte_unit)
            )
        found = optimize.milp(
            objective,
            integrality=1,
            bounds=(0, 1),
            constraints=rules,
            options={"mip_rel_gap": _GAP, "time_limit": _SECONDS},
        )
        return None if found.x is None else [o for o, taken in zip(self._options, found.x, strict=True) if taken > 0.5]
