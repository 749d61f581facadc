"""Where things go in the pages' charts, in percent of the plot, so that text keeps its size at any width."""

import math
from dataclasses import dataclass

from hyperquant.core.result import Recovery, Result, Search
from hyperquant.report.comparison import Row

_LABEL_HEIGHT, _LABEL_WIDTH = 6, 38


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def over(cls, low: float, high: float) -> "Axis":
        """With about four round steps."""
        rough = (high - low or 1) / 4
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return cls(math.floor(low / step) * step, (math.floor(high / step) + 1) * step, step)

    def at(self, value: float) -> float:
        return round(min(100, max(0, 100 * (value - self.low) / (self.high - self.low))), 2)

    @property
    def ticks(self) -> list[float]:
        return [round(self.low + n * self.step, 10) for n in range(round((self.high - self.low) / self.step) + 1)]


@dataclass(frozen=True)
class Point:
    label: str
    kind: str
    x: float
    y: float
    label_y: float


@dataclass(frozen=True)
class Scatter:
    unit: str
    x: Axis
    y: Axis
    points: list[Point]
    curve: str = ""
    """The points of an SVG polyline."""
    limits: tuple[float | None, float | None] = None, None
    """Where the goal's size and error lie."""


@dataclass(frozen=True)
class Cell:
    shade: float
    scheme: str | None
    title: str


@dataclass(frozen=True)
class HeatMap:
    scheme: str
    columns: list[str]
    rows: dict[int, list[Cell | None]]
    """By block."""


def size_against_error(rows: list[Row]) -> Scatter | None:
    """Runs that share an export are one point."""
    marks: dict[tuple[int, float], tuple[str, str]] = {}
    for row in rows:
        size, kl = row.result.size, row.result.fidelity.kl
        if kl is not None and size.export_bytes and size.source_bytes:
            alike = sum((r.result.recipe, r.result.gpu) == (row.result.recipe, row.result.gpu) for r in rows)
            marks.setdefault(
                (size.export_bytes, kl),
                (row.result.recipe if alike == 1 else row.name, "best" if row.is_best else "run"),
            )
            marks.setdefault((size.source_bytes, 0), ("source", "source"))
    if not marks:
        return None
    largest = max(size for size, _ in marks)
    unit, scale = _unit_for(largest)
    x, y = Axis.over(0, largest / scale), Axis.over(0, max(kl for _, kl in marks))
    points: list[Point] = []
    for (size_bytes, kl), (label, kind) in sorted(marks.items(), key=lambda mark: mark[0][1]):
        left, bottom = x.at(size_bytes / scale), y.at(kl)
        # Labels that would overlap are stacked upwards.
        taken = [point.label_y + _LABEL_HEIGHT for point in points if abs(point.x - left) < _LABEL_WIDTH]
        points.append(Point(label, kind, left, bottom, max([bottom, 3, *taken])))
    return Scatter(unit, x, y, points)


def recovery_axis(rows: list[Recovery], floor: float | None) -> Axis:
    values = [
        100,
        floor or 100,
        *(value for row in rows for value in (row.recovery_percent or 0, *(row.interval_percent or ()))),
    ]
    return Axis.over(max(0, min(values) - 1), min(199, max(values)))


def frontier(result: Result, search: Search) -> Scatter:
    """The part of the estimated curve that lies around the chosen model."""
    chosen = result.size.export_bytes or 0
    near = [point for point in search.frontier if point.export_bytes <= 1.5 * chosen] or search.frontier
    sizes = [chosen, *(point.export_bytes for point in (*near, *search.trials))]
    estimate = min(near, key=lambda point: abs(point.export_bytes - chosen)).kl
    kl = estimate if result.fidelity.kl is None else result.fidelity.kl
    unit, scale = _unit_for(max(sizes))
    x = Axis.over(min(sizes) / scale, max(sizes) / scale)
    y = Axis.over(0, min(4 * kl, max(kl, *(point.kl for point in (*near, *search.trials)))) or 1)
    marks = [(t.export_bytes, t.kl, "", "run") for t in search.trials if t.export_bytes != chosen]
    marks.append((chosen, kl, "chosen" if search.trials else "chosen (estimate)", "best"))
    points = [Point(label, kind, x.at(size / scale), y.at(at), y.at(at) + 5) for size, at, label, kind in marks]
    curve = " ".join(f"{x.at(p.export_bytes / scale)},{100 - y.at(p.kl):.2f}" for p in near if p.kl <= y.high)
    size_limit = search.max_bytes if search.max_bytes and search.max_bytes / scale < x.high else None
    kl_limit = search.max_kl if search.max_kl and search.max_kl < y.high else None
    return Scatter(unit, x, y, points, curve, (size_limit and x.at(size_limit / scale), kl_limit and y.at(kl_limit)))


def heat_map(result: Result, search: Search) -> HeatMap:
    """Every group as it would be in the recipe's main scheme, so that the cells can be compared."""
    scheme = str(result.scheme)
    columns = list(dict.fromkeys(group.layers for group in search.sensitivity))
    most = max(group.kl.get(scheme, 0) for group in search.sensitivity) or 1
    rows: dict[int, list[Cell | None]] = {}
    for group in search.sensitivity:
        title = ", ".join(f"{name}: {kl:.2g}" for name, kl in group.kl.items())
        cell = Cell(round(math.sqrt(group.kl.get(scheme, 0) / most), 3), group.chosen, title)
        rows.setdefault(group.block, [None] * len(columns))[columns.index(group.layers)] = cell
    return HeatMap(scheme, columns, rows)


def _unit_for(size: int) -> tuple[str, float]:
    return ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
