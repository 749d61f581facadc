"""The groups of layers among which a loss is shared out. Each holds whole fused layers, so it can be overridden."""

from collections import defaultdict
from dataclasses import dataclass
from typing import get_args

from hyperquant.config import catalog
from hyperquant.model.layer import Layer, Projection
from hyperquant.planning.plan import Plan

_WIDER_SCHEMES = ("ptpc_fp8", "ptpc_int8")


@dataclass(frozen=True)
class Group:
    """Quantized layers of one block and role: the last of their part, or all those before it, or all experts."""

    block: int | None
    role: str
    title: str
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Part:
    """A block's attention, mixer, MLP or experts. A side on which nothing is quantized has no group."""

    writers: tuple[Layer, ...]
    """The layers that write to the residual stream, quantized or not."""
    first: Group | None
    last: Group | None


def parts_of(plan: Plan, block: int) -> list[Part]:
    """The parts of a block that have a quantized layer."""
    layers_by_role = defaultdict(list)
    for layer in plan.anatomy.layers_in(block):
        layers_by_role[layer.role].append(layer)

    parts = []
    for role, layers in layers_by_role.items():
        quantized = [layer for layer in layers if layer in plan.selection.stored]
        if quantized:
            first = [layer for layer in quantized if not layer.writes_residual and role != "experts"]
            last = [layer for layer in quantized if layer.writes_residual or role == "experts"]
            writers = tuple(layer for layer in layers if layer.writes_residual)
            parts.append(Part(writers, _group(first), _group(last)))
    return parts


def head_of(plan: Plan) -> Group | None:
    """The head as a group, if it is quantized."""
    if plan.anatomy.head is None or plan.anatomy.head not in plan.selection.schemes:
        return None
    return _group([plan.anatomy.head])


def all_groups(plan: Plan) -> list[Group]:
    """Every group of the model, in the order of its blocks."""
    groups = []
    for block in range(len(plan.anatomy.blocks)):
        for part in parts_of(plan, block):
            groups += [part.first, part.last]
    return [group for group in (*groups, head_of(plan)) if group]


def wider_schemes(plan: Plan) -> list[str]:
    """The 8-bit schemes that are worth trying in place of the plan's, the better first, whichever GPU it is for."""
    used = set(plan.selection.schemes.values())
    if all(name in catalog.schemes() and catalog.schemes()[name].weights == "fp8_e4m3" for name in used):
        return []
    return [name for name in _WIDER_SCHEMES if name in plan.recipe.format.schemes and used != {name}]


def _group(layers: list[Layer]) -> Group | None:
    if not layers:
        return None
    first = layers[0]
    in_order = sorted(layers, key=lambda layer: get_args(Projection).index(layer.projection))
    title = ", ".join(dict.fromkeys(layer.short_name for layer in in_order))
    if first.role == "experts":
        title = "all"
    return Group(first.block, first.role, title, tuple(layers))
