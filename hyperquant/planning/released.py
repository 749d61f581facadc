"""Decides which of a quantized source's layers keep the codes and scales with which they were released."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, some
from hyperquant.core.units import in_bytes
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern, pattern_of
from hyperquant.model.storage import can_take_codes
from hyperquant.planning import matrix, rules
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import weights_in


def released_weight(source: Checkpoint, layer: Layer) -> EncodedWeight | None:
    """How the source stores this layer, if an export can hold it that way."""
    weight = source.encoded_weights.get(layer.tensor)
    if weight is None or weight.scheme is None or (source.merge and layer.tensor in source.merge.changes):
        return None
    # Gate and up cannot be parted within a block of a stack.
    cuts_a_block = (layer.first_row or 0) % catalog.schemes()[weight.scheme].rows_per_scale
    return None if cuts_a_block else weight


def copied_layers(plan: Plan) -> dict[Layer, str]:
    """The layers whose codes the export takes from the source: those that it keeps, and those that it need not round.

    Rounding a layer again to the grid that it is on already could only add error.
    """
    copied = dict(plan.selection.kept)
    if plan.source.storage and plan.recipe.format.keeps_codes and not plan.algorithms:
        schemes = catalog.schemes()
        for layer, scheme in plan.selection.schemes.items():
            weight = released_weight(plan.source, layer)
            if weight and can_take_codes(schemes[scheme], schemes[str(weight.scheme)]):
                copied[layer] = scheme
    return copied


def with_kept_layers(plan: Plan) -> tuple[Plan, list[str]]:
    """The plan, keeping each layer that the recipe leaves alone where the engine loads that mixture.

    Also returns a warning for each reason for which layers are widened instead.
    """
    source = plan.source
    if not source.encoded_weights or plan.recipe.format.source_copies:
        return plan, []

    left = [
        it for it in plan.anatomy.layers if it.tensor in source.encoded_weights and it not in plan.selection.schemes
    ]
    as_released = {layer: weight.scheme for layer in left if (weight := released_weight(source, layer))}
    condensed = _keeping(plan, {layer: str(scheme) for layer, scheme in as_released.items()}).condensed
    alone = set(left).intersection(condensed.anatomy.layers)

    widened: dict[Layer, str] = {}
    candidates: dict[Layer, str] = {}
    for layer in filter(alone.__contains__, condensed.anatomy.layers):
        scheme, why_not = _scheme_that_runs(plan, layer, as_released.get(layer))
        if why_not:
            widened[layer] = why_not
        else:
            candidates[layer] = scheme

    accepted: dict[Layer, str] = {}
    _accept(_keeping(condensed, {}), candidates, accepted, widened)
    by_kind = {_kind_in_block(layer, as_released[layer]): scheme for layer, scheme in accepted.items()}
    kinds = ((layer, _kind_in_block(layer, scheme)) for layer, scheme in as_released.items())
    kept = {layer: by_kind[kind] for layer, kind in kinds if kind in by_kind}
    return _keeping(plan, kept), list(_warnings(source, widened))


def scheme_to_keep(plan: Plan, layer: Layer) -> str | None:
    """The scheme in which this layer would stay if it were left alone, as far as the layer itself decides that."""
    weight = released_weight(plan.source, layer)
    scheme, why_not = _scheme_that_runs(plan, layer, weight.scheme if weight else None)
    return None if why_not else scheme


def _keeping(plan: Plan, kept: dict[Layer, str]) -> Plan:
    return replace(plan, selection=replace(plan.selection, kept=kept))


def _kind_in_block(layer: Layer, scheme: str | None) -> Hashable:
    return (layer.expert.module, layer.expert.leaf, scheme) if layer.expert else layer


def _scheme_that_runs(plan: Plan, layer: Layer, released: str | None) -> tuple[str, str | None]:
    """A scheme that holds the layer's codes, and the reason if it is of no use here."""
    request, entry = plan.request, plan.recipe.format
    if plan.rotates and not layer.in_draft:
        return "", "the rotation changes their weights"
    if released is None or not entry.keeps_codes or released not in entry.schemes:
        return "", f"{entry.title} cannot hold them as they are stored"
    if layer.role == "other" or EngineNames(plan.source, request.loader).needs_unquantized(layer):
        return "", f"{request.loader.title} is known to load them only unquantized"

    # Where a static input scale is of no use, a scale for each row holds the same weights.
    for scheme in (released, "ptpc_fp8") if released == "fp8" else (released,):
        rule = matrix.rule_for(plan.loader, request.gpu, scheme, layer.kind)
        if matrix.runs_well(rule) or (rule.support == "emulated" and request.allow_emulated):
            return scheme, None
    return "", f"{released} is {rule.support} on {request.gpu.name} with {request.loader.title}"


def _accept(
    plan: Plan, candidates: dict[Layer, str], accepted: dict[Layer, str], widened: dict[Layer, str], depth: int = 0
) -> None:
    """Accepts the candidates if they bring no new refusal. Else it tries them by part, and then by fused group."""
    before = {problem.message for problem in _refusals(_keeping(plan, dict(accepted)))}
    new = [it for it in _refusals(_keeping(plan, accepted | candidates)) if it.message not in before]
    if not new:
        accepted |= candidates
        return
    if depth == 2:
        widened |= dict.fromkeys(candidates, new[0].message.removesuffix("."))
        return

    groups: dict[Hashable, dict[Layer, str]] = defaultdict(dict)
    for layer, scheme in candidates.items():
        fused = layer.fused_group.title if layer.fused_group else as_pattern(layer.name)
        groups[layer.in_draft, layer.part, fused if depth else None][layer] = scheme
    # The largest come first, since shared experts may load only beside routed ones in the same scheme.
    for group in sorted(groups.values(), key=weights_in, reverse=True):
        _accept(plan, group, accepted, widened, depth + 1)


def _refusals(plan: Plan) -> list[Problem]:
    return [*rules.check(plan.subject), *plan.format_rules.problems(plan)]


def _warnings(source: Checkpoint, widened: dict[Layer, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for layer, reason in widened.items():
        by_reason[reason].append(layer)

    for reason, layers in by_reason.items():
        added = 0.0
        for layer in layers:
            expansion = source.tensors[layer.tensor]
            stored = sum(tensor.bytes for tensor in source.stored_for([layer.tensor]).values())
            added += (expansion.bytes - stored) * layer.copies * layer.elements / expansion.elements
        patterns = dict.fromkeys(map(pattern_of, layers))
        cost = in_bytes(round(added))
        yield f"The export widens {some(patterns)} to {source.dtype}, which adds {cost}, since {reason}."
