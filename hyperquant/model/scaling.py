"""The places in a block where a factor for each channel can move from one module into the layers that read it."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyperquant.model.layer import Layer


@dataclass(frozen=True)
class ScalingGroup:
    """A module, and all the layers that read its output. A factor can move from the one to the others."""

    feeder: Layer | str
    """A linear layer, or the name of a norm inside the block."""
    readers: tuple[Layer, ...]


@dataclass(frozen=True)
class FedRows:
    """The rows of a linear layer that the next layer reads."""

    rows: list[int]
    """In the order of the reader's columns."""
    heads: int = 1
    copies: int = 1
    """How many query heads read each of the `heads` of values. They must agree on its factors."""
    power: int = 1
    """The reader sees a row's factor to this power."""


def fed_rows(feeder: Layer, reader: Layer, config: Any) -> FedRows:
    """Which of the feeder's rows the reader's columns meet. `config` is transformers', of the language model."""
    feed = reader.function.feed
    if feed == "squared_rows":
        return FedRows(list(range(feeder.rows)), power=2)
    if feed == "middle_rows":
        return FedRows(list(range(reader.columns, 2 * reader.columns)))
    if feed == "last_rows_of_each_head":
        head_rows = feeder.rows // config.num_attention_heads
        value_rows = reader.columns // config.num_attention_heads
        rows: list[int] = []
        for end in range(head_rows, feeder.rows + 1, head_rows):
            rows += range(end - value_rows, end)
        return FedRows(rows)

    if feeder.projection not in ("v", "qkv"):
        return FedRows(list(range(feeder.rows - reader.columns, feeder.rows)))
    value_rows = feeder.rows
    if feeder.projection == "qkv":
        value_rows = (feeder.rows - reader.columns) // 2
    rows = list(range(feeder.rows - value_rows, feeder.rows))
    return FedRows(rows, heads=config.num_key_value_heads, copies=reader.columns // value_rows)


def scaling_groups(layers: list[Layer], schemes: Mapping[Layer, str]) -> list[ScalingGroup]:
    """The groups among one block's `layers` that smoothing may change: first the norms', then those inside a part.

    `schemes` holds the layers that may change. A group with any other layer is left out, so that what is excluded
    stays as it is. So is the `norm_before_experts`, whose readers see different tokens.
    """
    readers_by_norm = defaultdict(list)
    for layer in sorted(layers, key=_running_order):
        if layer.function.norm:
            readers_by_norm[layer.function.norm].append(layer)
    groups = []
    for norm, readers in readers_by_norm.items():
        # They must have one scheme and see the same tokens, which rules out a router and experts.
        may_change = all(layer in schemes and layer.role != "experts" for layer in readers)
        if may_change and len({schemes[layer] for layer in readers}) == 1:
            groups.append(ScalingGroup(norm, tuple(readers)))

    changing = [layer for layer in layers if layer in schemes]
    by_place = {(layer.parent, layer.projection): layer for layer in changing}
    for layer in changing:
        if layer.function.fed_by and (layer.parent, layer.function.fed_by) in by_place:
            groups.append(ScalingGroup(by_place[layer.parent, layer.function.fed_by], (layer,)))
    return groups


def norm_before_experts(layers: Sequence[Layer]) -> ScalingGroup | None:
    """The norm that one block's routed experts read, with all its readers. The router is usually one of them.

    It is None for a model with no family file, and for experts that work in a latent space.
    """
    norms = {layer.function.norm for layer in layers if layer.role == "experts" and layer.function.norm}
    if not norms or any(layer.role == "mlp" and layer.projection == "input" for layer in layers):
        return None
    (norm,) = norms
    return ScalingGroup(norm, tuple(layer for layer in layers if layer.function.norm == norm))


def fixed_readers(group: ScalingGroup, changing: Container[Layer], kept: Container[Layer]) -> list[Layer]:
    """The readers of the `norm_before_experts` that may not take its factors. A router may, unless it is `kept`."""
    return [layer for layer in group.readers if layer not in changing and (layer.role != "router" or layer in kept)]


def _running_order(layer: Layer) -> tuple[bool, bool]:
    return not layer.in_mixer, not layer.function.reads_residual
