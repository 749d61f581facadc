"""Chooses by the estimates, makes and measures that model, and corrects the estimates until the goal is met."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from hyperquant.core import cache
from hyperquant.core.errors import RunError
from hyperquant.core.result import Choice, Result, Search, Sensitivity
from hyperquant.core.units import in_bytes
from hyperquant.jobs.search.sensitivity import Costs, measure_costs
from hyperquant.jobs.search.solver import Solver
from hyperquant.model.anatomy import Layer
from hyperquant.planning import goal
from hyperquant.planning.choices import Choices, Picks
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_for
from hyperquant.runtime.devices import fast_cpu_linear
from hyperquant.runtime.source import Workbench
from hyperquant.text.tokens import Sample, in_batches

MOST_TRIALS = 4
_AIM = 0.95
_NEAR_ENOUGH = 0.85
_WORTH_A_TRIAL = 0.99
_TOKENS_IN_A_BATCH = 1024
_MOST_TOKENS = 32768

Made = TypeVar("Made", bound=tuple[object, object, Result])


@dataclass(frozen=True)
class _Trial(Generic[Made]):
    picks: Picks
    estimate: float
    folder: Path
    made: Made

    @property
    def kl(self) -> float:
        measured = self.made[-1].fidelity.kl
        return self.estimate if measured is None else measured

    @property
    def bytes(self) -> int:
        return self.made[-1].size.export_bytes or 0


def run_search(
    bench: Workbench, samples: list[Sample], draft: Path, attempt: Callable[[Plan, Path], Made]
) -> tuple[Made, Search]:
    """`attempt` makes, verifies and measures a plan's model in a folder. The best one ends up in `draft`."""
    choices = bench.plan.choices
    assert choices is not None
    shutil.rmtree(draft, ignore_errors=True)
    costs, tokens = _costs(bench, choices, samples, draft.with_name("inputs"))
    solver, trials = Solver(choices, costs), list[_Trial[Made]]()
    while picks := _next_picks(choices, solver, trials):
        plan = _plan_for(bench, choices, picks)
        bench.progress.say(f"Trial {len(trials) + 1}: {in_bytes(plan.export_bytes)}, mostly in {plan.recipe.scheme}.")
        # A stopped search finds each trial's finished blocks here again.
        (place := draft.with_name(f"trial-{len(trials)}")).mkdir(exist_ok=True)
        trials.append(_Trial(picks, solver.kl_of(picks), place / draft.name, attempt(plan, place / draft.name)))
        if trials[-1].made[-1].fidelity.kl is not None:
            bench.progress.say(f"Trial {len(trials)} has a KL divergence of {trials[-1].kl:.4f}.")
        best = min(trials, key=lambda trial: _rank(choices, trial))
        for loser in (trial for trial in trials if trial is not best):
            shutil.rmtree(loser.folder.parent, ignore_errors=True)
    best.folder.rename(draft)

    correction = best.kl / best.estimate if best.estimate else 1
    frontier = {choices.bytes_of(picks): correction * solver.kl_of(picks) for picks in solver.frontier()}
    return best.made, Search(
        goal=choices.goal,
        max_kl=choices.kl_limit,
        max_gb=choices.max_gb,
        max_bytes=choices.most_bytes,
        tokens=tokens,
        frontier=tuple(Choice(export_bytes=size, kl=kl) for size, kl in sorted(frontier.items())),
        trials=tuple(Choice(export_bytes=t.bytes, kl=t.kl) for t in trials if t.made[-1].fidelity.kl is not None),
        sensitivity=tuple(_sensitivities(choices, best.picks, costs, correction)),
    )


def _next_picks(choices: Choices, solver: Solver, trials: list[_Trial[Made]]) -> Picks | None:
    """A predicted size can fall short, so a trial that came out too large leaves less room for the next."""
    too_large = [trial for trial in trials if _excess(choices, trial)]
    rooms = [choices.most_bytes, *(choices.bytes_of(trial.picks) - _excess(choices, trial) for trial in too_large)]
    room = min((room for room in rooms if room is not None), default=None)
    picks = _aim(choices, solver, [trial for trial in trials if not _excess(choices, trial)], room)
    is_new = picks is not None and all(list(picks) != list(trial.picks) for trial in trials)
    return picks if is_new and len(trials) < MOST_TRIALS else None


def _aim(choices: Choices, solver: Solver, trials: list[_Trial[Made]], most_bytes: int | None) -> Picks | None:
    limit = choices.kl_limit
    if limit is None:
        return None if trials else solver.most_faithful(most_bytes)
    if not trials:
        return solver.smallest(_AIM * limit, most_bytes)
    met, missed = ([trial for trial in trials if (trial.kl <= limit) == side] for side in (True, False))
    if any(trial.kl >= _NEAR_ENOUGH * limit for trial in met):
        return None
    # Each miss after the first aims lower.
    aim = limit * _AIM ** max(1, len(missed) * len(missed))
    nearest = min(trials, key=lambda trial: abs(trial.kl - aim))
    budget = nearest.estimate * aim / nearest.kl if nearest.kl else float("inf")
    if met and missed:
        low, high = max(met, key=lambda trial: trial.kl), min(missed, key=lambda trial: trial.kl)
        budget = low.estimate + (high.estimate - low.estimate) * (aim - low.kl) / (high.kl - low.kl)
    picks = solver.smallest(min([budget, *(_AIM * trial.estimate for trial in missed)]), most_bytes)
    return picks if all(choices.bytes_of(picks) < _WORTH_A_TRIAL * t.bytes for t in met) else None


def _excess(choices: Choices, trial: _Trial[Made]) -> int:
    return max(0, trial.bytes - round(choices.max_gb * 1e9)) if choices.max_gb else 0


def _rank(choices: Choices, trial: _Trial[Made]) -> tuple[int, bool, float]:
    misses = choices.kl_limit is None or trial.kl > choices.kl_limit
    return _excess(choices, trial), misses, trial.kl if misses else trial.bytes


def _plan_for(bench: Workbench, choices: Choices, picks: Picks) -> Plan:
    request = choices.request.model_copy(update={"recipe": choices.recipe(choices.request.recipe, picks)})
    verdict = judge_for(request, bench.plan.source)
    if verdict.reasons or verdict.plan is None:
        raise RunError(*verdict.reasons)
    for warning in (warning for warning in verdict.warnings if warning not in bench.progress.warnings):
        bench.progress.warn(warning)
    return verdict.plan


def _costs(bench: Workbench, choices: Choices, samples: list[Sample], scratch: Path) -> tuple[Costs, int]:
    """Half of the samples are enough to rank layers, and keep the cost within that of a few calibration passes."""
    plan, length = bench.plan, max(map(len, samples))
    samples = samples[: max(1, min(len(samples) // 2, _MOST_TOKENS // length))]
    batches = in_batches(samples, max(1, _TOKENS_IN_A_BATCH // length))
    wanted = defaultdict(set)
    for layer, kind in (item for d in choices.decisions for option in d.options for item in option.types.items()):
        wanted[layer].add(kind)

    def measure() -> Costs:
        scratch.mkdir(exist_ok=True)
        with bench.progress.stage("Measuring sensitivity", 2 * len(plan.anatomy.blocks)) as step, fast_cpu_linear():
            costs = measure_costs(plan, wanted, batches, bench.devices.first, scratch, step)
        shutil.rmtree(scratch)
        return costs

    asked = {layer.name: sorted(kinds) for layer, kinds in wanted.items()}
    key = [cache.identity(plan.source), batches, asked, plan.recipe.algorithm, bench.devices.name, cache.versions()]
    return cache.cached("sensitivity", key, measure), sum(map(len, samples))


def _sensitivities(choices: Choices, picks: Picks, costs: Costs, correction: float) -> Iterator[Sensitivity]:
    for decision, pick in zip(choices.decisions, picks, strict=True):
        for group in goal.fused(list(decision.layers)):
            kl = {
                option.scheme: correction * sum(costs[layer.name][option.types[layer]] for layer in group)
                for option in decision.options
                if option.scheme
            }
            yield Sensitivity(block=group[0].block or 0, layers=_label(group), chosen=pick.types.get(group[0]), kl=kl)


def _label(layers: tuple[Layer, ...]) -> str:
    first = layers[0]
    leaves = "/".join(layer.leaf.removesuffix("_proj") for layer in layers)
    return "experts" if first.expert else f"{first.parent.rpartition('.')[2]} {leaves}"
