"""Decides which of a quantized source's layers keep the codes and scales with which they were released."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from hyperquant.config import catalog
from hyperquant.core.errors import some
from hyperquant.core.units import in_bytes
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight, bits_of
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern, pattern_of
from hyperquant.model.storage import can_take_codes
from hyperquant.planning import matrix
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import representative_of, weights_in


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
    if plan.source.storage and plan.recipe.format.in_our_schemes and not plan.algorithms:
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
    source, rounded = plan.source, plan.selection.schemes
    if not source.encoded_weights or plan.recipe.format.source_copies:
        return plan, []

    # Experts that are alike, and are stored alike, are judged as one.
    alike = defaultdict(list)
    for layer in plan.anatomy.layers:
        if layer.tensor in source.encoded_weights and layer not in rounded:
            weight = released_weight(source, layer)
            kind = (layer.expert.module, layer.expert.leaf) if layer.expert else layer
            alike[kind, weight and weight.scheme].append(layer)
    members = {representative_of(layers): layers for layers in alike.values()}
    widened = {layer: reason for layer in members if (reason := _why_widened(plan, layer))}
    candidates = {layer: _schemes_that_run(plan, layer)[0] for layer in members if layer not in widened}

    def keeping(base: Plan, layers: Iterable[Layer]) -> Plan:
        kept = {each: candidates[layer] for layer in layers for each in members[layer]}
        return replace(base, selection=replace(base.selection, kept=kept))

    plan = keeping(plan, candidates)
    if candidates and plan.obstacles:
        widened |= _refused(candidates, partial(keeping, plan.condensed))
        plan = keeping(plan, (layer for layer in candidates if layer not in widened))
    return plan, list(_warnings(source, widened))


def scheme_to_keep(plan: Plan, layer: Layer) -> str | None:
    """The scheme in which this layer would stay if it were left alone, as far as the layer itself decides that."""
    return None if _why_widened(plan, layer) else _schemes_that_run(plan, layer)[0]


def _why_widened(plan: Plan, layer: Layer) -> str | None:
    """Why this layer cannot stay as it was released, whatever the others do, or None if it can."""
    source, entry, engine = plan.source, plan.recipe.format, plan.loader
    weight = released_weight(source, layer)
    if plan.rotates and not layer.in_draft:
        return "the rotation changes their weights"
    if source.merge and layer.tensor in source.merge.changes:
        return "the adapter changes their weights"
    if weight is None or not entry.in_our_schemes or weight.scheme not in entry.schemes:
        return f"{entry.title} cannot hold them as they are stored"
    if layer.role == "other" or EngineNames(source, engine).needs_unquantized(layer):
        return f"{engine.title} is not known to load them quantized"
    if not _schemes_that_run(plan, layer):
        support = matrix.rule_for(engine, plan.request.gpu, str(weight.scheme), layer.kind).support
        return f"{weight.scheme} is {support} on {plan.request.gpu.name} with {engine.title}"
    return None


def _schemes_that_run(plan: Plan, layer: Layer) -> list[str]:
    """The schemes that hold the layer's codes and that the engine runs on the plan's GPU, the best first."""
    released = str(plan.source.encoded_weights[layer.tensor].scheme)
    schemes = [released]
    if released == "fp8":
        # Where a static input scale is of no use, a scale for each row holds the same weights.
        schemes.append("ptpc_fp8")
    if layer.in_draft and released == "mxfp4_weight_only" and ("mxfp4", layer.kind) in plan.selection.used_schemes:
        # Some engines need one scheme for both, and how a draft is rounded does not change what the model writes.
        schemes.insert(0, "mxfp4")

    usable = ("emulated", *matrix.RUNS_WELL) if plan.request.allow_emulated else matrix.RUNS_WELL
    return [it for it in schemes if matrix.rule_for(plan.loader, plan.request.gpu, it, layer.kind).support in usable]


def _refused(candidates: Iterable[Layer], keeping: Callable[[list[Layer]], Plan]) -> dict[Layer, str]:
    """The candidates that the engine would not load beside the others, each with the reason.

    They are tried all together, then a part of the model at a time, and then a kind of layer at a time.
    """
    accepted: list[Layer] = []
    known = keeping(accepted).obstacles
    refused = dict.fromkeys(candidates, "")
    for depth in (0, 2, 3):
        groups = defaultdict(list)
        for layer in refused:
            kind = layer.fused_group.title if layer.fused_group else as_pattern(layer.name)
            groups[(layer.in_draft, layer.part, kind)[:depth]].append(layer)
        refused = {}
        # The largest come first, since shared experts may load only beside routed ones in the same scheme.
        for group in sorted(groups.values(), key=weights_in, reverse=True):
            new = [problem for problem in keeping(accepted + group).obstacles if problem not in known]
            if new:
                refused |= dict.fromkeys(group, new[0].message.removesuffix("."))
            else:
                accepted += group
    return refused


def _warnings(source: Checkpoint, widened: dict[Layer, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for layer, reason in widened.items():
        by_reason[reason].append(layer)

    for reason, layers in by_reason.items():
        stored = sum(layer.copies * source.stored_bytes_of(layer) for layer in layers)
        cost = in_bytes(weights_in(layers) * bits_of(source.dtype) // 8 - stored)
        patterns = dict.fromkeys(map(pattern_of, layers))
        yield f"The export widens {some(patterns)} to {source.dtype}, which adds {cost}, since {reason}."
