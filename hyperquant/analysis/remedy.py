"""Finds the override that wins back the most KL divergence for the fewest bytes, among those that the plan accepts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice

from hyperquant.analysis.allocator import Cost, allocate
from hyperquant.analysis.groups import Group, all_groups, wider_schemes
from hyperquant.config import overrides
from hyperquant.config.schema import Recipe
from hyperquant.core.measurements import Losses, Remedy
from hyperquant.core.result import Search
from hyperquant.planning import algorithms, formats, matrix
from hyperquant.planning.choices import in_fused_groups, patterns_for
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_variant

# A group is worth its bytes if each of them wins back this many times what the average one does.
_TIMES_THE_AVERAGE = 2
# A smaller share of the KL divergence is lost in the estimate's noise.
_LEAST_SHARE = 0.05
# One 8-bit scheme in place of another may take no bytes at all.
_LEAST_BYTES_A_WEIGHT = 0.01
# Steps that the plan refuses together, as when they would not fit, are chosen again within this share of their bytes.
_SHARE_TRIED_NEXT = 0.7


@dataclass(frozen=True)
class _Step:
    """What one group would gain in another scheme, and what that would cost."""

    group: Group
    gain: float
    likely_gain: float
    """Steps are chosen for high estimates, and some are high by chance. So each counts a standard error less."""
    bytes: float


def with_remedy(losses: Losses, plan: Plan, search: Search | None = None) -> Losses:
    """The losses with the best override for the plan's GPU and engine, if it has one. The job adds its command.

    After a `search`, the override keeps to the size that its goal allows.
    """
    total = sum(loss.kl for loss in losses.groups)
    best = None
    best_worth = 0.0
    if total:
        most_bytes = search.max_bytes if search else None
        wider = (_Change(plan, scheme, most_bytes) for scheme in wider_schemes(plan))
        # Of the wider schemes, only the first that is accepted is tried. Later ones suffer more from unseen outliers.
        for change in (*islice(filter(_Change.is_possible, wider), 1), _Change(plan, None, most_bytes)):
            remedy, cost = change.remedy(losses)
            if remedy and remedy.kl_gain >= _LEAST_SHARE * total and remedy.kl_gain / cost > best_worth:
                best, best_worth = remedy, remedy.kl_gain / cost
    return losses.model_copy(update={"remedy": best})


class _Change:
    """Plans the run again with some of its groups in another `scheme`, where None leaves them unquantized."""

    def __init__(self, plan: Plan, scheme: str | None, most_bytes: int | None) -> None:
        self._plan = plan
        self._scheme = scheme
        self._most_bytes = most_bytes
        self._names = Names(plan.anatomy)
        self._extra_bytes: dict[tuple[object, ...], int | None] = {}
        # What stays as it was released only rounds its inputs, which no override is worth undoing.
        self._groups = [group for group in all_groups(plan) if plan.selection.kept.keys().isdisjoint(group.layers)]

    def is_possible(self) -> bool:
        """Whether the plan accepts the scheme for any group."""
        return any(self._extra_bytes_of(group) is not None for group in self._groups)

    def remedy(self, losses: Losses) -> tuple[Remedy | None, float]:
        """The best step and all others that are far above the average, as far as the plan accepts, and their cost."""
        steps = list(self._steps(losses))
        if not steps:
            return None, 0
        average = sum(step.gain for step in steps) / sum(step.bytes for step in steps)
        price = min(_TIMES_THE_AVERAGE * average, max(step.gain / step.bytes for step in steps))
        decisions = [(Cost(0, 0, False), Cost(step.bytes, -step.gain, True)) for step in steps]
        room = math.inf
        while picks := allocate(decisions, price, most_bytes=room):
            chosen = list(compress(steps, picks))
            groups, cost = [step.group for step in chosen], sum(step.bytes for step in chosen)
            if variant := self._accepted(groups):
                remedy = Remedy(
                    scheme=self._scheme,
                    groups=tuple((group.block, group.role, group.title) for group in groups),
                    override=_as_override(self._plan.recipe, self._patterns(groups), self._scheme),
                    command="",
                    extra_bytes=variant.export_bytes - self._plan.export_bytes,
                    kl_gain=sum(step.likely_gain for step in chosen),
                )
                return remedy, cost
            room = _SHARE_TRIED_NEXT * cost
        return None, 0

    def _steps(self, losses: Losses) -> Iterator[_Step]:
        """A step for each group that would gain from the scheme."""
        measured = {(loss.block, loss.role, loss.layers): loss for loss in losses.groups}
        for group in self._groups:
            if loss := measured.get((group.block, group.role, group.title)):
                gain = loss.kl - loss.kl_in.get(self._scheme, loss.kl) if self._scheme else loss.kl
                if gain > 0 and (extra_bytes := self._extra_bytes_of(group)) is not None:
                    likely_gain = gain * (1 - loss.standard_error / loss.kl)
                    yield _Step(group, gain, likely_gain, max(extra_bytes, _LEAST_BYTES_A_WEIGHT * loss.weights))

    def _extra_bytes_of(self, group: Group) -> int | None:
        """What this group alone would add, or None if it is refused. Alike groups are planned once."""
        schemes = frozenset(self._plan.selection.schemes[layer] for layer in group.layers)
        kind = (group.role, group.title, sum(layer.elements for layer in group.layers), schemes)
        if kind not in self._extra_bytes:
            variant = self._accepted([group]) if schemes != {self._scheme} else None
            self._extra_bytes[kind] = variant.export_bytes - self._plan.export_bytes if variant else None
        return self._extra_bytes[kind]

    def _patterns(self, groups: list[Group]) -> list[str]:
        in_blocks = [layer for group in groups if group.block is not None for layer in group.layers]
        outside = [group.role for group in groups if group.block is None]
        return [*patterns_for(self._names, in_fused_groups(in_blocks)), *outside]

    def _accepted(self, groups: list[Group]) -> Plan | None:
        """The plan with these groups changed and no others, unless it is refused, newly emulated or serves less."""
        plan, scheme = self._plan, self._scheme
        recipe = plan.recipe
        patterns = self._patterns(groups)
        if scheme:
            recipe = recipe.model_copy(update={"layers": recipe.layers | dict.fromkeys(patterns, scheme)})
        else:
            recipe = recipe.model_copy(update={"exclude_layers": (*recipe.exclude_layers, *patterns)})
        if any(formats.recipe_mistakes(recipe)) or any(algorithms.check_combination(recipe)):
            return None
        verdict = judge_variant(plan.request.model_copy(update={"recipe": recipe}), plan)
        variant = verdict.plan
        if verdict.reasons or variant is None or variant.request.context != plan.request.context:
            return None
        if self._most_bytes and variant.export_bytes > self._most_bytes:
            return None
        new_schemes = variant.selection.used_schemes - plan.selection.used_schemes
        if matrix.is_emulated(variant.request, variant.loader, new_schemes):
            return None
        changed = {layer: scheme for group in groups for layer in group.layers}
        expected = {layer: name for layer, name in {**plan.selection.schemes, **changed}.items() if name}
        return variant if variant.selection.schemes == expected else None


def _as_override(recipe: Recipe, patterns: list[str], scheme: str | None) -> str:
    """Hydra adds to a mapping, but replaces a list."""
    if scheme is None:
        return overrides.for_patterns("exclude_layers", (*recipe.exclude_layers, *patterns))
    return overrides.for_layers(dict.fromkeys(patterns, scheme))
