"""Runs side by side, with the best trade-offs of size for accuracy marked."""

import csv
import io
from collections import Counter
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


@dataclass(frozen=True)
class Row:
    name: str
    folder: Path
    result: Result
    is_best: bool

    @property
    def note(self) -> str | None:
        return self.result.skip_reason or self.result.error

    def figures(self) -> dict[str, Any]:
        result = self.result
        return {
            "run": self.name,
            **result.model_dump(include={"status", "recipe", "scheme", "model", "gpu", "model_path"}),
            "export_bytes": result.size.export_bytes,
            "kl": result.fidelity.kl,
            "top1": result.fidelity.top1,
            "least_recovery_percent": least_recovery(result),
            "best": self.is_best,
            "note": self.note,
            "peak_output_tokens_per_second": result.speed and result.speed.peak.export.output_tokens_per_second,
            "speed_up": result.speed and result.speed.peak.speed_up,
        }

    def cells(self) -> list[object]:
        result, recovery = self.result, least_recovery(self.result)
        return [
            self.name + " ★" * self.is_best,
            result.status.replace("_", " "),
            in_bytes(result.size.export_bytes) if result.size.export_bytes else "",
            "" if result.fidelity.kl is None else f"{result.fidelity.kl:.4f}",
            "" if result.fidelity.top1 is None else f"{result.fidelity.top1:.1%}",
            "" if recovery is None else f"{recovery:.2f}%",
            rounded(result.speed.peak.export.output_tokens_per_second) if result.speed else "",
            speed_up(result.speed.peak) if result.speed else "",
        ]


def least_recovery(result: Result) -> float | None:
    return min(
        (r.recovery_percent for r in result.recovery if r.gated and r.recovery_percent is not None), default=None
    )


def compare(results: dict[Path, Result]) -> list[Row]:
    names = Counter(folder.name for folder in results)
    points = {folder: point for folder, result in results.items() if (point := _point(result))}

    def is_best(folder: Path) -> bool:
        kind, *mine = points[folder]
        peers = (point for other, point in points.items() if _on_same_samples(results[folder], results[other]))
        rivals = (theirs for other, *theirs in peers if other == kind and theirs != mine)
        return not any(size <= mine[0] and error <= mine[1] for size, error in rivals)

    return [
        Row(
            folder.name if names[folder.name] == 1 else str(folder),
            folder,
            result,
            folder in points and is_best(folder),
        )
        for folder, result in results.items()
    ]


def _point(result: Result) -> tuple[Any, Any, Any] | None:
    """What it can be compared with, its size, and its error."""
    if result.status not in ("done", "gate_missed"):
        return None
    fidelity, recovery = result.fidelity, least_recovery(result)
    if fidelity.kl is not None:
        return (result.model, fidelity.text, fidelity.tokens), result.size.export_bytes, fidelity.kl
    tasks = [(row.label, row.samples) for row in result.recovery]
    return None if recovery is None else ((result.model, tasks), result.size.export_bytes, -recovery)


def _on_same_samples(*results: Result) -> bool:
    """A result with no digest is judged by its text's name alone."""
    return len({result.fidelity.samples_digest for result in results} - {None}) < 2


def filled_columns(rows: list[Row]) -> tuple[list[str], list[list[object]]]:
    return without_empty_columns(HEADER, [row.cells() for row in rows])


def show_comparison(out: Console, rows: list[Row]) -> None:
    out.print(table(*filled_columns(rows), numeric_from=2), soft_wrap=False)
    if any(row.is_best for row in rows):
        out.print(LEGEND, style="dim")
    for row in rows:
        if row.note:
            out.print(inert(f"{row.name}: {row.note}"), style="yellow")


def as_markdown(rows: list[Row]) -> str:
    header, cells = filled_columns(rows)
    with_notes = [[*line, row.note or ""] for line, row in zip(cells, rows, strict=True)]
    return f"{markdown_table([*header, 'note'], with_notes)}\n{LEGEND}\n"


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0].figures())
    writer.writerows(map(_not_a_formula, row.figures().values()) for row in rows)
    return text.getvalue()


def _not_a_formula(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + inert(value)
