"""Finds the override that wins back the most KL divergence for the fewest bytes, among those that the plan accepts."""

import math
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
    bytes: float
    relative_error: float

    @property
    def likely_gain(self) -> float:
        """Steps are chosen for high estimates, and some are high by chance. So each counts a standard error less."""
        return self.gain * (1 - self.relative_error)


def with_remedy(losses: Losses, plan: Plan, search: Search | None = None) -> Losses:
    """The losses with the best override for the plan's GPU and engine, if it has one. The job adds its command.

    After a `search`, the override keeps to the size that its goal allows.
    """
    best = None
    best_worth = 0.0
    total = sum(loss.kl for loss in losses.groups)
    if total:
        variants = _Variants(plan, search.max_bytes if search else None)
        # Of the wider schemes, only the first that is accepted is tried. Later ones suffer more from unseen outliers.
        wider = filter(variants.any_may_take, wider_schemes(plan))
        for scheme in (*islice(wider, 1), None):
            steps = _worthwhile(_steps(losses, variants, scheme), variants, scheme)
            gain = sum(step.likely_gain for step in steps)
            if gain < _LEAST_SHARE * total:
                continue
            worth = gain / sum(step.bytes for step in steps)
            if worth > best_worth:
                best = variants.remedy(steps, scheme)
                best_worth = worth
    return losses.model_copy(update={"remedy": best})


def _steps(losses: Losses, variants: "_Variants", scheme: str | None) -> list[_Step]:
    """A step for each group that would gain from `scheme`, where None leaves it unquantized."""
    measured = {(loss.block, loss.role, loss.layers): loss for loss in losses.groups}
    steps = []
    for group in variants.groups:
        loss = measured.get((group.block, group.role, group.title))
        if loss is None:
            continue
        gain = loss.kl
        if scheme:
            gain -= loss.kl_in.get(scheme, loss.kl)
        extra_bytes = variants.extra_bytes_of(group, scheme)
        if gain > 0 and extra_bytes is not None:
            cost = max(extra_bytes, _LEAST_BYTES_A_WEIGHT * loss.weights)
            steps.append(_Step(group, gain, cost, loss.standard_error / loss.kl))
    return steps


def _worthwhile(steps: list[_Step], variants: "_Variants", scheme: str | None) -> list[_Step]:
    """The best step and all others that are far above the average, as far as the plan accepts them."""
    if not steps:
        return []
    average = sum(step.gain for step in steps) / sum(step.bytes for step in steps)
    price = min(_TIMES_THE_AVERAGE * average, max(step.gain / step.bytes for step in steps))
    decisions = [(Cost(0, 0, False), Cost(step.bytes, -step.gain, True)) for step in steps]
    room = math.inf
    while picks := allocate(decisions, price, most_bytes=room):
        chosen = list(compress(steps, picks))
        if variants.accepted([step.group for step in chosen], scheme):
            return chosen
        room = _SHARE_TRIED_NEXT * sum(step.bytes for step in chosen)
    return []


class _Variants:
    """Plans the run again with some of its groups in another scheme."""

    def __init__(self, plan: Plan, most_bytes: int | None) -> None:
        self._plan = plan
        self._most_bytes = most_bytes
        self._names = Names(plan.anatomy)
        self._extra_bytes: dict[tuple[object, ...], int | None] = {}
        # What stays as it was released only rounds its inputs, which no override is worth undoing.
        self.groups = [group for group in all_groups(plan) if plan.selection.kept.keys().isdisjoint(group.layers)]

    def any_may_take(self, scheme: str) -> bool:
        """Whether the plan accepts this scheme for any group."""
        return any(self.extra_bytes_of(group, scheme) is not None for group in self.groups)

    def extra_bytes_of(self, group: Group, scheme: str | None) -> int | None:
        """What this group alone would add, or None if it is refused. Alike groups are planned once."""
        schemes = frozenset(self._plan.selection.schemes[layer] for layer in group.layers)
        kind = (group.role, group.title, sum(layer.elements for layer in group.layers), schemes, scheme)
        if kind not in self._extra_bytes:
            self._extra_bytes[kind] = None
            variant = self.accepted([group], scheme)
            if variant and schemes != {scheme}:
                self._extra_bytes[kind] = variant.export_bytes - self._plan.export_bytes
        return self._extra_bytes[kind]

    def remedy(self, steps: list[_Step], scheme: str | None) -> Remedy:
        """Describes steps that the plan has accepted."""
        groups = [step.group for step in steps]
        variant = self.accepted(groups, scheme)
        assert variant is not None
        return Remedy(
            scheme=scheme,
            groups=tuple((group.block, group.role, group.title) for group in groups),
            override=_as_override(self._plan.recipe, self._patterns(groups), scheme),
            command="",
            extra_bytes=variant.export_bytes - self._plan.export_bytes,
            kl_gain=sum(step.likely_gain for step in steps),
        )

    def _patterns(self, groups: list[Group]) -> list[str]:
        in_blocks = [layer for group in groups if group.block is not None for layer in group.layers]
        outside = [group.role for group in groups if group.block is None]
        return [*patterns_for(self._names, in_fused_groups(in_blocks)), *outside]

    def accepted(self, groups: list[Group], scheme: str | None) -> Plan | None:
        """The plan with these groups changed and no others, unless it is refused, newly emulated or serves less."""
        plan = self._plan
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
