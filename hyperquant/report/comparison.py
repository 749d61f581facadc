"""Runs side by side, with the best trade-offs of size for accuracy marked."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from hyperquant.core.console import inert
from hyperquant.core.result import Result
from hyperquant.core.units import in_bytes
from hyperquant.report.text import markdown_table, table, without_empty_columns
from hyperquant.report.wording import rounded, speed_up

HEADER = ["run", "status", "size", "KL", "top-1", "least recovery", "peak tokens/s", "speed-up"]
LEGEND = "★ No other run of this model, measured alike, is both smaller and more faithful."
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Row:
    """One run in a comparison. It `is_best` if no comparable run is both smaller and more faithful."""

    name: str
    folder: Path
    result: Result
    is_best: bool

    @property
    def note(self) -> str | None:
        """Why the run was skipped or failed, if it was."""
        return self.result.skip_reason or self.result.error

    def figures(self) -> dict[str, Any]:
        """Returns the run's unrounded figures by name, for CSV and JSON."""
        result = self.result
        peak_rate = None
        peak_speed_up = None
        if result.speed:
            peak_rate = result.speed.peak.export.output_tokens_per_second
            peak_speed_up = result.speed.peak.speed_up
        return {
            "run": self.name,
            **result.model_dump(include={"status", "recipe", "scheme", "model", "gpu", "model_path"}),
            "export_bytes": result.size.export_bytes,
            "kl": result.fidelity.kl,
            "top1": result.fidelity.top1,
            "least_recovery_percent": least_recovery(result),
            "best": self.is_best,
            "note": self.note,
            "peak_output_tokens_per_second": peak_rate,
            "speed_up": peak_speed_up,
        }

    def cells(self) -> list[object]:
        """Returns a table cell for each column of HEADER. What was not measured is an empty string."""
        result = self.result
        cells = dict.fromkeys(HEADER, "")
        cells["run"] = self.name
        if self.is_best:
            cells["run"] += " ★"
        cells["status"] = result.status.replace("_", " ")
        if result.size.export_bytes:
            cells["size"] = in_bytes(result.size.export_bytes)
        if result.fidelity.kl is not None:
            cells["KL"] = f"{result.fidelity.kl:.4f}"
        if result.fidelity.top1 is not None:
            cells["top-1"] = f"{result.fidelity.top1:.1%}"
        recovery = least_recovery(result)
        if recovery is not None:
            cells["least recovery"] = f"{recovery:.2f}%"
        if result.speed:
            cells["peak tokens/s"] = rounded(result.speed.peak.export.output_tokens_per_second)
            cells["speed-up"] = speed_up(result.speed.peak)
        return list(cells.values())


@dataclass(frozen=True)
class _TradeOff:
    """A run's size and error, and what the error was measured on."""

    measured_on: tuple[object, ...]
    samples_digest: str | None
    export_bytes: Any
    error: float

    def is_comparable_with(self, other: "_TradeOff") -> bool:
        if self.measured_on != other.measured_on:
            return False
        # A result with no digest is judged by its text's name alone.
        if self.samples_digest is None or other.samples_digest is None:
            return True
        return self.samples_digest == other.samples_digest

    def beats(self, other: "_TradeOff") -> bool:
        if not self.is_comparable_with(other):
            return False
        if self.export_bytes == other.export_bytes and self.error == other.error:
            return False
        return bool(self.export_bytes <= other.export_bytes and self.error <= other.error)

    def is_unbeaten_by(self, others: Iterable["_TradeOff"]) -> bool:
        return not any(other.beats(self) for other in others)


def least_recovery(result: Result) -> float | None:
    """Returns the lowest recovery, in percent, among the metrics that the gate judges, or None if there is none."""
    percents = []
    for row in result.recovery:
        if row.gated and row.recovery_percent is not None:
            percents.append(row.recovery_percent)
    return min(percents, default=None)


def compare(results: dict[Path, Result]) -> list[Row]:
    """Takes results by their run folder, and returns a row for each, with the best trade-offs marked."""
    trade_offs = {}
    for folder, result in results.items():
        trade_off = _trade_off(result)
        if trade_off:
            trade_offs[folder] = trade_off

    name_counts = Counter(folder.name for folder in results)
    rows = []
    for folder, result in results.items():
        name = folder.name
        if name_counts[name] > 1:
            name = str(folder)
        is_best = folder in trade_offs and trade_offs[folder].is_unbeaten_by(trade_offs.values())
        rows.append(Row(name, folder, result, is_best))
    return rows


def _trade_off(result: Result) -> _TradeOff | None:
    """The error is the KL divergence or, failing that, the least recovery negated. With neither, it is unranked."""
    if result.status not in ("done", "gate_missed"):
        return None
    fidelity = result.fidelity
    export_bytes = result.size.export_bytes
    if fidelity.kl is not None:
        measured_on = (result.model, fidelity.text, fidelity.tokens)
        return _TradeOff(measured_on, fidelity.samples_digest, export_bytes, fidelity.kl)
    recovery = least_recovery(result)
    if recovery is None:
        return None
    tasks = []
    for row in result.recovery:
        tasks.append((row.label, row.samples))
    return _TradeOff((result.model, tasks), fidelity.samples_digest, export_bytes, -recovery)


def filled_columns(rows: list[Row]) -> tuple[list[str], list[list[object]]]:
    """Returns the table's header and cells, without the columns that no run fills."""
    cells = []
    for row in rows:
        cells.append(row.cells())
    return without_empty_columns(HEADER, cells)


def show_comparison(out: Console, rows: list[Row]) -> None:
    """Prints the runs to `out` as a table, with its legend and each run's note."""
    header, cells = filled_columns(rows)
    out.print(table(header, cells, numeric_from=2), soft_wrap=False)
    if any(row.is_best for row in rows):
        out.print(LEGEND, style="dim")
    for row in rows:
        if row.note:
            out.print(inert(f"{row.name}: {row.note}"), style="yellow")


def as_markdown(rows: list[Row]) -> str:
    """Returns the runs as a Markdown table, with a column for their notes."""
    header, cells = filled_columns(rows)
    header.append("note")
    for line, row in zip(cells, rows, strict=True):
        line.append(row.note or "")
    return f"{markdown_table(header, cells)}\n{LEGEND}\n"


def as_csv(rows: list[Row]) -> str:
    """Returns the runs' figures as CSV, under a header line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0].figures().keys())
    for row in rows:
        line = []
        for value in row.figures().values():
            line.append(_not_a_formula(value))
        writer.writerow(line)
    return text.getvalue()


def _not_a_formula(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet show the text, not run it."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(_FORMULA_STARTS):
        return "'" + inert(value)
    return inert(value)
