"""What a search may choose in a format that holds our schemes: a scheme, or none, for each group of fused layers."""

from collections import defaultdict
from dataclasses import replace

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.shard_sizes import StoredAs, file_bytes, layer_tensors
from hyperquant.model.engine_names import EngineNames, family_facts
from hyperquant.model.layer import Layer
from hyperquant.planning import matrix, rules
from hyperquant.planning.choices import Choices, Decision, Option, in_fused_groups
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan
from hyperquant.planning.released import scheme_to_keep, with_kept_layers
from hyperquant.planning.selection import UNDECIDED, condensed_layers


def scheme_choices(plan: Plan, names: Names, stored_as: StoredAs) -> Choices:
    """A decision for each group of the plan's undecided layers, among the schemes that its GPU and engine run well."""
    settled = {layer: scheme for layer, scheme in plan.selection.schemes.items() if scheme != UNDECIDED}
    undecided = [layer for layer in plan.selection.schemes if layer not in settled]
    if not set(undecided).isdisjoint(plan.selection.q_layers):
        message = "FP8 attention needs one scheme for all q projections, so a search cannot choose theirs."
        fix = "Settle it, as with 'recipe.layers={*self_attn: ptpc_fp8}', or set recipe.attention=null."
        raise RequestError(Problem("recipe.attention", message, fix))

    decisions = tuple(_decision(plan, layers, stored_as) for layers in _with_one_scheme(plan, undecided))
    for decision in decisions:
        settled.update(decision.smallest.types)
    decided_bytes = sum(decision.smallest.bytes for decision in decisions)
    smallest, _ = with_kept_layers(replace(plan, selection=replace(plan.selection, schemes=settled)))
    return Choices(plan.request, names, decisions, other_bytes=smallest.export_bytes - decided_bytes)


def _with_one_scheme(plan: Plan, layers: list[Layer]) -> list[tuple[Layer, ...]]:
    """The fused groups. All layers on which the engine ignores overrides are one group more.

    Where the engine fuses shared experts with the routed ones, those of each block are one group.
    """
    fuses_experts = bool(family_facts(plan.source, plan.request.loader).rejected_shared_experts)
    engine_names = EngineNames(plan.source, plan.request.loader)
    tied = []
    free = []
    experts_by_block = defaultdict(list)
    for layer in layers:
        if engine_names.ignores_override(layer):
            tied.append(layer)
        elif fuses_experts and layer.role in ("experts", "shared_experts"):
            experts_by_block[layer.block].append(layer)
        else:
            free.append(layer)
    groups = in_fused_groups(free) + [tuple(experts) for experts in experts_by_block.values()]
    if tied:
        groups.append(tuple(tied))
    return groups


def _decision(plan: Plan, layers: tuple[Layer, ...], stored_as: StoredAs) -> Decision:
    goal = plan.recipe.goal
    assert goal is not None
    lines = read_conf("search")["schemes"]
    if goal.schemes:
        lines = [[scheme] for scheme in dict.fromkeys(goal.schemes)]

    condensed = condensed_layers(layers)

    def size_in(scheme: str | None) -> int:
        """With no scheme the layers stay in the source's type."""
        return sum(it.copies * file_bytes(layer_tensors(it, scheme, plan.source.dtype, stored_as)) for it in condensed)

    options = []
    for line in lines:
        if scheme := _first_that_suits(plan, condensed, line, is_asked_for=bool(goal.schemes)):
            options.append(Option(scheme, size_in(scheme), dict.fromkeys(layers, scheme)))
    engine_names = EngineNames(plan.source, plan.request.loader)
    if not options or not any(engine_names.needs_quantized(layer) for layer in condensed):
        # Layers that the search leaves alone stay as they were released, if they can.
        kept = {scheme_to_keep(plan, layer) for layer in condensed}
        options.append(Option(None, size_in(kept.pop() if len(kept) == 1 else None), {}))
    return Decision(layers, tuple(options))


def _first_that_suits(plan: Plan, layers: tuple[Layer, ...], line: list[str], is_asked_for: bool) -> str | None:
    request = plan.request
    engine = plan.loader
    engine_names = EngineNames(plan.source, engine)
    kinds = {layer.kind for layer in layers}
    emulated = None
    for scheme in line:
        if any(rules.misfit(plan.source, layer, scheme, request.tp) for layer in layers):
            continue
        if any(rules.mamba_misfit(plan.source, layer, scheme, engine, request.tp) for layer in layers):
            continue
        if rules.rejects_input_scale(plan.source, layers[0], scheme, engine):
            continue
        if any(engine_names.rejects(layer, scheme) for layer in layers):
            continue
        if "experts" in kinds and rules.rejects_experts(plan.source, scheme, engine):
            continue
        if "experts" in kinds and rules.mixes_badly(scheme, engine) and not is_asked_for:
            continue
        found = [matrix.rule_for(engine, request.gpu, scheme, kind) for kind in kinds]
        # A rule with a caveat is taken only if the goal asks for its scheme.
        if all(matrix.runs_well(rule) and (is_asked_for or not rule.why) for rule in found):
            return scheme
        supports = {rule.support for rule in found}
        if "emulated" in supports and "unsupported" not in supports and request.allow_emulated and emulated is None:
            emulated = scheme
    return emulated
