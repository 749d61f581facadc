"""Where things go in the pages' charts, in percent of the plot, so that text keeps its size at any width."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hyperquant.core.measurements import Fidelity, Losses, PartFidelity, Recovery
from hyperquant.core.result import Result, Search
from hyperquant.report import losses
from hyperquant.report.comparison import Row

_LABEL_HEIGHT = 9
_LABEL_WIDTH = 38
_LOWEST_LABEL = 3
_LABEL_ABOVE_POINT = 5
_MOST_BLOCK_LABELS = 12


class Axis(NamedTuple):
    """A linear axis from `low` to `high`, with a tick at every `step`."""

    low: float
    high: float
    step: float

    @classmethod
    def over(cls, low: float, high: float) -> "Axis":
        """Returns an axis that covers `low` to `high` in about four round steps."""
        span = (high - low) or 1
        rough_step = span / 4
        power_of_ten = 10 ** math.floor(math.log10(rough_step))
        for factor in (1, 2, 5, 10):
            step = power_of_ten * factor
            if step >= rough_step:
                break
        return cls(math.floor(low / step) * step, (math.floor(high / step) + 1) * step, step)

    def at(self, value: float) -> float:
        """Returns where `value` lies, in percent of the axis. A value beyond an end lies at that end."""
        percent = 100 * (value - self.low) / (self.high - self.low)
        return round(min(100, max(0, percent)), 2)

    def limit_at(self, limit: float) -> float | None:
        """Returns where a limit lies, or None if it is 0 or beyond the end."""
        return self.at(limit) if 0 < limit < self.high else None

    @property
    def ticks(self) -> list[float]:
        """The values that get a label, both ends included."""
        steps = round((self.high - self.low) / self.step)
        return [round(self.low + index * self.step, 10) for index in range(steps + 1)]


class Point(NamedTuple):
    """A labelled point of a scatter plot. Its `kind` is "source", "run" or "best"."""

    label: str
    kind: str
    x: float
    y: float
    label_y: float


class Scatter(NamedTuple):
    """A plot of KL divergence (y) against size (x, in `unit`)."""

    unit: str
    x: Axis
    y: Axis
    points: list[Point]
    curve: str = ""
    """The points of an SVG polyline."""
    limits: tuple[float | None, float | None] = None, None
    """Where the goal's size and error lie."""


class Cell(NamedTuple):
    """A cell of the heat map: its shade from 0 to 1, the scheme that its layers got, and its tooltip."""

    shade: float
    scheme: str | None
    title: str


class HeatMap(NamedTuple):
    """A table of how much each group of layers suffers in `scheme`."""

    scheme: str
    columns: list[str]
    rows: dict[int, list[Cell | None]]
    """By block."""


class Column(NamedTuple):
    """One block in the chart of losses. Its `label` may be empty, and its `title` is its tooltip."""

    label: str
    title: str
    pieces: list[tuple[int, float]]
    """From the bottom up, the number of each kind of layer and its height."""


def size_against_error(rows: list[Row]) -> Scatter | None:
    """Returns a plot of the runs and their sources, or None if fewer than two have a size and a KL divergence."""
    # Runs with the same figures are one point, and so are their sources.
    models: dict[tuple[int, float], tuple[str, str]] = {}
    for row, label in zip(rows, _labels(rows), strict=True):
        size, kl = row.result.size, row.result.fidelity.kl
        if kl is not None and size.export_bytes and size.source_bytes:
            models.setdefault((size.export_bytes, kl), (label, "best" if row.is_recommended else "run"))
            models.setdefault((size.source_bytes, 0), ("source", "source"))
    if sum(kind != "source" for _, kind in models.values()) < 2:
        return None
    largest, highest_kl = map(max, zip(*models, strict=True))
    unit, bytes_per_unit = _unit_for(largest)
    size_axis = Axis.over(0, largest / bytes_per_unit)
    kl_axis = Axis.over(0, highest_kl)

    points: list[Point] = []
    for size_bytes, kl in sorted(models, key=lambda figures: figures[1]):
        left = size_axis.at(size_bytes / bytes_per_unit)
        bottom = kl_axis.at(kl)
        # Labels that would overlap are stacked upwards.
        above_others = [lower.label_y + _LABEL_HEIGHT for lower in points if abs(lower.x - left) < _LABEL_WIDTH]
        points.append(Point(*models[size_bytes, kl], left, bottom, max(bottom, _LOWEST_LABEL, *above_others)))
    return Scatter(unit, size_axis, kl_axis, points)


def _labels(rows: list[Row]) -> list[str]:
    """The shortest thing that tells the runs apart: their recipes, their schemes, or their names."""
    for field in ("recipe", "scheme"):
        labels = [str(getattr(row.result, field)) for row in rows]
        if len(set(labels)) == len(rows):
            return labels
    return [row.name for row in rows]


def loss_by_block(found: Losses) -> tuple[Axis, list[Column]]:
    """Returns an axis in percent of the whole loss, and a column for each block, stacked by kind of layer."""
    all_kl = sum(loss.kl for loss in found.groups) or 1
    blocks: dict[int | None, dict[str, float]] = defaultdict(dict)
    for loss in found.groups:
        blocks[loss.block][losses.kind_title(loss.role, loss.layers)] = loss.kl / all_kl
    return _stacked(blocks, [kind.title for kind in losses.by_kind(found)])


def rerouted_by_block(fidelity: Fidelity) -> tuple[Axis, list[Column]]:
    """Returns an axis in percent of the routers' choices, and a column for each block with experts."""
    return _stacked({block.block: {"": block.share} for block in fidelity.rerouted}, [""], least_percent=1)


def _stacked(
    blocks: dict[int | None, dict[str, float]], titles: list[str], least_percent: float = 0
) -> tuple[Axis, list[Column]]:
    """Stacks each block's shares in the order of their `titles`. A tooltip lists those whose title is not empty."""
    axis = Axis.over(0, max(least_percent, *(100 * sum(shares.values()) for shares in blocks.values())))
    label_every = math.ceil(len(blocks) / _MOST_BLOCK_LABELS)
    columns = []
    for place, (block, shares) in enumerate(blocks.items()):
        name = "head" if block is None else str(block)
        pieces = [(number, axis.at(100 * shares[title])) for number, title in enumerate(titles) if title in shares]
        tooltip = [f"{name}: {sum(shares.values()):.1%}"]
        tooltip += [f"{title} {shares[title]:.1%}" for title in titles if title and title in shares]
        columns.append(Column(name if place % label_every == 0 else "", "\n".join(tooltip), pieces))
    return axis, columns


def parts_axis(parts: Sequence[PartFidelity]) -> Axis:
    """Returns an axis for the KL divergence of each part of a text. A very long interval runs off its end."""
    highest = max(part.kl for part in parts)
    ends = [part.kl_interval[1] for part in parts if part.kl_interval]
    return Axis.over(0, min(max(ends, default=highest), 3 * highest))


def recovery_axis(rows: list[Recovery], floor: float | None) -> Axis:
    """Returns an axis, in percent, that covers 100, the gate's floor, and each recovery with its interval."""
    values = [100, floor or 100]
    for row in rows:
        values += [row.recovery_percent or 0, *(row.interval_percent or ())]
    return Axis.over(max(0, min(values) - 1), min(199, max(values)))


def frontier(result: Result, search: Search) -> Scatter:
    """Returns a plot of a search: the chosen model, the other trials, and the estimated curve around them."""
    chosen_bytes = result.size.export_bytes or 0
    nearby = [choice for choice in search.frontier if choice.export_bytes <= 1.5 * chosen_bytes] or search.frontier
    chosen_kl = result.fidelity.kl
    if chosen_kl is None:
        closest = min(nearby, key=lambda choice: abs(choice.export_bytes - chosen_bytes))
        chosen_kl = closest.kl

    choices = (*nearby, *search.trials)
    sizes = [chosen_bytes, *(choice.export_bytes for choice in choices)]
    kls = [chosen_kl, *(choice.kl for choice in choices)]
    unit, bytes_per_unit = _unit_for(max(sizes))
    size_axis = Axis.over(min(sizes) / bytes_per_unit, max(sizes) / bytes_per_unit)
    # The smallest choices are far worse than the rest, and would flatten the plot.
    highest_kl = min(4 * chosen_kl, max(kls))
    kl_axis = Axis.over(0, highest_kl or 1)

    def point(label: str, kind: str, size_bytes: int, kl: float) -> Point:
        bottom = kl_axis.at(kl)
        return Point(label, kind, size_axis.at(size_bytes / bytes_per_unit), bottom, bottom + _LABEL_ABOVE_POINT)

    others = [trial for trial in search.trials if trial.export_bytes != chosen_bytes]
    points = [point("", "run", trial.export_bytes, trial.kl) for trial in others]
    points.append(point("chosen" if search.trials else "chosen (estimate)", "best", chosen_bytes, chosen_kl))
    on_curve = [point("", "run", choice.export_bytes, choice.kl) for choice in nearby if choice.kl <= kl_axis.high]
    curve = " ".join(f"{place.x},{100 - place.y:.2f}" for place in on_curve)  # SVG counts from the top.

    limits = size_axis.limit_at((search.max_bytes or 0) / bytes_per_unit), kl_axis.limit_at(search.max_kl or 0)
    return Scatter(unit, size_axis, kl_axis, points, curve, limits)


def heat_map(result: Result, search: Search) -> HeatMap:
    """Returns the sensitivity of each group of layers, all in the recipe's main scheme so that they compare."""
    scheme = str(result.scheme)
    columns = list(dict.fromkeys(group.layers for group in search.sensitivity))
    highest_kl = max(group.kl.get(scheme, 0) for group in search.sensitivity) or 1

    rows: dict[int, list[Cell | None]] = {}
    for group in search.sensitivity:
        shade = math.sqrt(group.kl.get(scheme, 0) / highest_kl)
        title = ", ".join(f"{name}: {kl:.2g}" for name, kl in group.kl.items())
        row = rows.setdefault(group.block, [None] * len(columns))
        row[columns.index(group.layers)] = Cell(round(shade, 3), group.chosen, title)
    return HeatMap(scheme, columns, rows)


def _unit_for(size_bytes: int) -> tuple[str, float]:
    if size_bytes >= 1e9:
        return "GB", 1e9
    return "MB", 1e6
