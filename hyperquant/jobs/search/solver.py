"""Picks one option for each decision: a multiple-choice knapsack, solved by HiGHS."""

import numpy
from scipy import optimize, sparse

from hyperquant.jobs.search.sensitivity import Costs
from hyperquant.planning.choices import Choices, Option, Picks

_GAP = 1e-4
_SECONDS = 30
_POINTS = 24


class Solver:
    """Trades size against KL divergence among the `choices`, given each layer's estimated `costs`."""

    def __init__(self, choices: Choices, costs: Costs) -> None:
        self._choices = choices
        self._costs = costs
        # Each option is a variable that is 1 if it is picked, and else 0.
        self._options: list[Option] = []
        decision_numbers = []
        for number, decision in enumerate(choices.decisions):
            for option in decision.options:
                self._options.append(option)
                decision_numbers.append(number)

        # Both are scaled to about 1, since the solver's tolerances are absolute.
        self._kl_unit = self.kl_of(choices.smallest) or 1
        self._byte_unit = sum(option.bytes for option in choices.smallest) / 1000
        self._kl = numpy.array([1000 * self.kl_of([option]) / self._kl_unit for option in self._options])
        self._bytes = numpy.array([option.bytes / self._byte_unit for option in self._options])

        # A row for each decision, with a 1 in the column of each of its options.
        count = len(self._options)
        one_each = sparse.csr_array((numpy.ones(count), (decision_numbers, range(count))))
        self._rules = [
            optimize.LinearConstraint(one_each, 1, 1),
            # Or it would be no quantized model.
            optimize.LinearConstraint([option.scheme is not None for option in self._options], lb=1),
        ]

    def kl_of(self, picks: Picks) -> float:
        """Returns the estimated KL divergence of a model with these options."""
        layer_costs = []
        for option in picks:
            for layer, kind in option.types.items():
                layer_costs.append(self._costs[layer.name][kind])
        return sum(layer_costs)

    def most_faithful(self, most_bytes: int | None) -> Picks:
        """Returns the picks with the least KL divergence within `most_bytes`, or the smallest if none fit."""
        return self._solve(self._kl, None, most_bytes) or self._choices.smallest

    def smallest(self, most_kl: float, most_bytes: int | None) -> Picks:
        """Returns the smallest picks within both limits, or the most faithful if none are faithful enough."""
        # The small share of KL divergence breaks ties between picks of one size.
        return self._solve(self._bytes + 1e-3 * self._kl, most_kl, most_bytes) or self.most_faithful(most_bytes)

    def frontier(self) -> list[Picks]:
        """Returns the most faithful picks at a range of sizes, from the smallest model to the most faithful."""
        least = self._choices.bytes_of(self._choices.smallest)
        most = self._choices.bytes_of(self.most_faithful(None))
        frontier = []
        for point in range(_POINTS + 1):
            # The sizes lie closer together at the small end, where the error falls fast.
            size = int(least + (most - least) * (point / _POINTS) ** 2)
            frontier.append(self.most_faithful(size))
        return frontier

    def _solve(self, objective: object, most_kl: float | None, most_bytes: int | None) -> list[Option] | None:
        rules = list(self._rules)
        if most_kl is not None:
            rules.append(optimize.LinearConstraint(self._kl, ub=1000 * most_kl / self._kl_unit))
        if most_bytes is not None:
            room = most_bytes - self._choices.other_bytes
            rules.append(optimize.LinearConstraint(self._bytes, ub=room / self._byte_unit))
        found = optimize.milp(
            objective,
            integrality=1,
            bounds=(0, 1),
            constraints=rules,
            options={"mip_rel_gap": _GAP, "time_limit": _SECONDS},
        )
        if found.x is None:
            return None
        picks = []
        for option, taken in zip(self._options, found.x, strict=True):
            if taken > 0.5:
                picks.append(option)
        return picks
