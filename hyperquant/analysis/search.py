"""Chooses by the estimates, makes and measures that model, and corrects the estimates until the goal is met."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hyperquant.analysis.allocator import Cost, allocate
from hyperquant.analysis.sensitivity import Costs, measure_costs
from hyperquant.core import cache
from hyperquant.core.errors import RunError
from hyperquant.core.measurements import Fidelity
from hyperquant.core.result import Choice, Search, Sensitivity
from hyperquant.core.units import in_bytes
from hyperquant.model.layer import Layer
from hyperquant.planning.choices import Choices, Picks, in_fused_groups
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_variant
from hyperquant.runtime.backward import TOKENS_IN_A_BATCH
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.text.tokens import Sample, in_batches

_POINTS = 24
MOST_TRIALS = 4
# A search aims at this share of the limit on the KL divergence, to leave room for the estimate's error.
_AIM = 0.95
# A trial that meets the limit and uses this share of it ends the search.
_NEAR_ENOUGH = 0.85
# Once the goal is met, another trial must promise to be below this share of the size.
_WORTH_A_TRIAL = 0.99
_MOST_TOKENS = 32768


class Solver:
    """Trades size against KL divergence among the `choices`, given each layer's estimated `costs`."""

    def __init__(self, choices: Choices, costs: Costs) -> None:
        self._choices = choices
        self._costs = costs
        # With no scheme anywhere, it would be no quantized model.
        self._decisions = [
            [Cost(option.bytes, self.kl_of([option]), option.scheme is not None) for option in decision.options]
            for decision in choices.decisions
        ]

    def kl_of(self, picks: Picks) -> float:
        """Returns the estimated KL divergence of a model with these options."""
        return sum(self._costs[layer.name][kind] for option in picks for layer, kind in option.types.items())

    def most_faithful(self, most_bytes: int | None) -> Picks:
        """Returns the picks with the least KL divergence within `most_bytes`, or the smallest if none fit."""
        return self._solve(0, math.inf, most_bytes) or self._choices.smallest

    def smallest(self, most_kl: float, most_bytes: int | None) -> Picks:
        """Returns the smallest picks within both limits, or the most faithful if none are faithful enough."""
        return self._solve(math.inf, most_kl, most_bytes) or self.most_faithful(most_bytes)

    def frontier(self) -> dict[int, float]:
        """Returns the least KL divergence at a range of sizes, from the smallest model to the most faithful."""
        least = self._choices.bytes_of(self._choices.smallest)
        most = self._choices.bytes_of(self.most_faithful(None))
        kl_by_size = {}
        for point in range(_POINTS + 1):
            # The sizes lie closer together at the small end, where the error falls fast.
            picks = self.most_faithful(int(least + (most - least) * (point / _POINTS) ** 2))
            kl_by_size[self._choices.bytes_of(picks)] = self.kl_of(picks)
        return dict(sorted(kl_by_size.items()))

    def _solve(self, kl_per_byte: float, most_kl: float, most_bytes: int | None) -> Picks | None:
        room = math.inf if most_bytes is None else most_bytes - self._choices.other_bytes
        numbers = allocate(self._decisions, kl_per_byte, most_kl, room)
        if numbers is None:
            return None
        return [decision.options[number] for decision, number in zip(self._choices.decisions, numbers, strict=True)]


@dataclass(frozen=True)
class _Trial:
    """One mixture that was made, with the KL divergence that the solver estimated for it."""

    picks: Picks
    estimate: float
    folder: Path
    bytes: int
    kl: float
    """As it was measured, or else the estimate."""
    excess: int
    """By how many bytes it is over `max_gb`."""
    loses_sinks: bool


def run_search(
    context: JobContext, samples: list[Sample], draft: Path, attempt: Callable[[Plan, Path], tuple[int, Fidelity]]
) -> tuple[int, Search]:
    """Searches for the mixture that best meets the plan's goal, and leaves that model in `draft`.

    The layers' sensitivity is measured on `samples`. `attempt` makes a plan's model in a folder, and gives its size and
    its fidelity. Returns the number of the best attempt, counted from 0, and the record of the search.
    """
    choices = context.plan.choices
    assert choices is not None
    shutil.rmtree(draft, ignore_errors=True)
    costs, tokens = _costs(context, choices, samples)
    solver = Solver(choices, costs)

    trials: list[_Trial] = []
    measured = []
    while len(trials) < MOST_TRIALS and (picks := _next_picks(choices, solver, trials)):
        number = len(trials) + 1
        plan = _plan_for(context, choices, picks)
        context.progress.say(f"Trial {number}: {in_bytes(plan.export_bytes)}, mostly in {plan.recipe.scheme}.")
        # A stopped search finds each trial's finished blocks here again.
        folder = draft.with_name(f"trial-{len(trials)}") / draft.name
        folder.parent.mkdir(exist_ok=True)
        size, fidelity = attempt(plan, folder)
        kl, estimate = fidelity.kl, solver.kl_of(picks)
        excess = max(0, size - round(choices.max_gb * 1e9)) if choices.max_gb else 0
        trials.append(
            _Trial(picks, estimate, folder, size, estimate if kl is None else kl, excess, fidelity.loses_sinks)
        )
        if kl is not None:
            measured.append(Choice(export_bytes=size, kl=kl))
            context.progress.say(f"Trial {number} has a KL divergence of {kl:.4f}.")

        best = min(trials, key=partial(_rank, choices))
        for trial in trials:
            if trial is not best:
                context.store.forget(context.store.stage_of(trial.folder))
                shutil.rmtree(trial.folder.parent, ignore_errors=True)
    best.folder.rename(draft)

    correction = best.kl / best.estimate if best.estimate else 1
    return trials.index(best), Search(
        goal=choices.goal,
        max_kl=choices.kl_limit,
        max_gb=choices.max_gb,
        max_bytes=choices.most_bytes,
        tokens=tokens,
        frontier=tuple(Choice(export_bytes=size, kl=correction * kl) for size, kl in solver.frontier().items()),
        trials=tuple(measured),
        sensitivity=tuple(_sensitivities(choices, best.picks, costs, correction)),
    )


def _next_picks(choices: Choices, solver: Solver, trials: list[_Trial]) -> Picks | None:
    """Returns the mixture to try next, or None when the search is over."""
    # A predicted size can fall short, so a trial that came out too large leaves less room for the next.
    size_limits = [choices.bytes_of(trial.picks) - trial.excess for trial in trials if trial.excess]
    if choices.most_bytes is not None:
        size_limits.append(choices.most_bytes)
    small_enough = [trial for trial in trials if not trial.excess]
    picks = _aim(choices, solver, small_enough, min(size_limits, default=None))
    if picks is None or any(list(picks) == list(trial.picks) for trial in trials):
        return None
    return picks


def _aim(choices: Choices, solver: Solver, trials: list[_Trial], most_bytes: int | None) -> Picks | None:
    """Returns the mixture that should meet the goal, or None if it would not improve on these trials."""
    limit = choices.kl_limit
    if limit is None:
        return None if trials else solver.most_faithful(most_bytes)
    if not trials:
        return solver.smallest(_AIM * limit, most_bytes)

    met = [trial for trial in trials if trial.kl <= limit]
    missed = [trial for trial in trials if trial.kl > limit]
    if any(trial.kl >= _NEAR_ENOUGH * limit for trial in met):
        return None

    # Each miss after the first aims lower.
    aim = limit * _AIM ** max(1, len(missed) ** 2)
    budget = min([_estimate_for(aim, met, missed), *(_AIM * trial.estimate for trial in missed)])
    picks = solver.smallest(budget, most_bytes)
    if any(choices.bytes_of(picks) >= _WORTH_A_TRIAL * trial.bytes for trial in met):
        return None
    return picks


def _estimate_for(aim: float, met: list[_Trial], missed: list[_Trial]) -> float:
    """The estimate that should measure as `aim`."""
    if met and missed:
        # It lies on the line through the trials on either side of the limit.
        low = max(met, key=lambda trial: trial.kl)
        high = min(missed, key=lambda trial: trial.kl)
        return low.estimate + (high.estimate - low.estimate) * (aim - low.kl) / (high.kl - low.kl)
    # It is taken to be off by the same factor as the nearest trial's.
    nearest = min(met or missed, key=lambda trial: abs(trial.kl - aim))
    return nearest.estimate * aim / nearest.kl if nearest.kl else math.inf


def _rank(choices: Choices, trial: _Trial) -> tuple[int, bool, bool, float]:
    """Lowest is best. The two limits come first, then keeping every sink, and then the size or else the KL."""
    if choices.kl_limit is None or trial.kl > choices.kl_limit:
        return trial.excess, True, trial.loses_sinks, trial.kl
    return trial.excess, False, trial.loses_sinks, trial.bytes


def _plan_for(context: JobContext, choices: Choices, picks: Picks) -> Plan:
    request = choices.request.model_copy(update={"recipe": choices.recipe(choices.request.recipe, picks)})
    verdict = judge_variant(request, context.plan)
    if verdict.reasons or verdict.plan is None:
        raise RunError(*verdict.reasons)
    for warning in verdict.warnings:
        context.progress.warn(warning)
    return verdict.plan


def _costs(context: JobContext, choices: Choices, samples: list[Sample]) -> tuple[Costs, int]:
    """Returns each layer's cost in each scheme, measured or from the cache, and the number of tokens behind it."""
    plan = context.plan
    length = max(len(sample) for sample in samples)
    # Half of the samples are enough to rank layers, and keep the cost within that of a few calibration passes.
    samples = samples[: max(1, min(len(samples) // 2, _MOST_TOKENS // length))]
    batches = in_batches(samples, max(1, TOKENS_IN_A_BATCH // length))
    wanted = defaultdict(set)
    for decision in choices.decisions:
        for option in decision.options:
            for layer, kind in option.types.items():
                wanted[layer].add(kind)

    def measure() -> Costs:
        stage = context.progress.stage("Measuring sensitivity", 2 * len(plan.anatomy.blocks), "quantizing")
        with stage as step, fast_cpu_linear():
            return measure_costs(plan, wanted, batches, context.devices.first, context.scratch, step)

    asked = {layer.name: sorted(kinds) for layer, kinds in wanted.items()}
    key = context.key_for(batches, asked, plan.recipe.algorithm)
    tokens = sum(len(sample) for sample in samples)
    return cache.cached("sensitivity", key, measure), tokens


def _sensitivities(choices: Choices, picks: Picks, costs: Costs, correction: float) -> Iterator[Sensitivity]:
    for decision, pick in zip(choices.decisions, picks, strict=True):
        for group in in_fused_groups(decision.layers):
            kl = {}
            for option in decision.options:
                if option.scheme:
                    kl[option.scheme] = correction * sum(costs[layer.name][option.types[layer]] for layer in group)
            yield Sensitivity(block=group[0].block or 0, layers=_label(group), chosen=pick.types.get(group[0]), kl=kl)


def _label(layers: tuple[Layer, ...]) -> str:
    """A short name for fused layers, such as "self_attn q/k/v"."""
    first = layers[0]
    if first.expert:
        return "experts"
    module = first.parent.rpartition(".")[2]
    leaves = "/".join(layer.short_name for layer in layers)
    return f"{module} {leaves}"
