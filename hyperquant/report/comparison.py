"""Runs side by side, with one recommended for each model and GPU."""

import csv
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from hyperquant.config.catalog import ANY_GPU
from hyperquant.core.console import inert
from hyperquant.core.private import for_sharing
from hyperquant.core.result import Result
from hyperquant.core.units import in_bytes
from hyperquant.report.recommendation import Recommendation, is_best, least_recovery, on_one_text, recommend, ruled_out
from hyperquant.report.text import Cells, in_markdown, markdown_table, table, without_empty_columns
from hyperquant.report.wording import measured_on, rounded, speed_up

HEADER = ["run", "status", "size", "KL", "top-1", "faulty answers", "least recovery", "peak tokens/s", "speed-up"]
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Row:
    """One run in a comparison. It `is_best` if no comparable run is both smaller and more faithful."""

    name: str
    folder: Path
    result: Result
    is_best: bool
    recommendation: Recommendation
    """That for its model and GPU, which may be of another run."""
    other_text: str | None
    """A warning, if it was measured on another text than its model's other runs."""

    @property
    def is_recommended(self) -> bool:
        return self.recommendation.folder == self.folder

    @property
    def standing(self) -> str:
        """Its status in words, with what else rules out a run that is done."""
        reason = ruled_out(self.result)
        if reason and self.result.status == "done":
            return f"done, but {reason}"
        return self.result.status.replace("_", " ")

    @property
    def note(self) -> str | None:
        """Why the run was skipped or failed, and why its figures are not comparable, if either holds."""
        return " ".join(filter(None, (self.result.skip_reason or self.result.error, self.other_text))) or None

    def figures(self) -> dict[str, Any]:
        """Returns the run's unrounded figures by name, for CSV and JSON."""
        result = self.result
        peak = result.speed.peak if result.speed else None
        # It says why the run is recommended, or why no run for its model and GPU is.
        has_a_why = self.recommendation.folder in (self.folder, None)
        return {
            "run": self.name,
            **result.model_dump(include={"status", "recipe", "scheme", "model", "gpu", "model_path"}),
            "export_bytes": result.size.export_bytes,
            "kl": result.fidelity.kl,
            "top1": result.fidelity.top1,
            "least_recovery_percent": least_recovery(result),
            "best": self.is_best,
            "note": self.note,
            "peak_output_tokens_per_second": peak.export.output_tokens_per_second if peak else None,
            "speed_up": peak.speed_up if peak else None,
            "recommended": self.is_recommended,
            "why": self.recommendation.why if has_a_why else None,
        }

    def cells(self) -> list[object]:
        """Returns a table cell for each column of HEADER. What was not measured is an empty string."""
        result = self.result
        cells = dict.fromkeys(HEADER, "")
        cells["run"] = self.name
        if self.is_recommended:
            cells["run"] += " ★"
        cells["status"] = self.standing
        if result.size.export_bytes:
            cells["size"] = in_bytes(result.size.export_bytes)
        if result.fidelity.kl is not None:
            cells["KL"] = f"{result.fidelity.kl:.4f}"
        if result.fidelity.top1 is not None:
            cells["top-1"] = f"{result.fidelity.top1:.1%}"
        if result.answers:
            cells["faulty answers"] = f"{result.answers.any_fault.export} of {result.answers.prompts}"
        recovery = least_recovery(result)
        if recovery is not None:
            cells["least recovery"] = f"{recovery:.2f}%"
        if result.speed:
            cells["peak tokens/s"] = rounded(result.speed.peak.export.output_tokens_per_second)
            cells["speed-up"] = speed_up(result.speed.peak)
        return list(cells.values())


@dataclass(frozen=True)
class Group:
    """The runs of one model for one GPU."""

    title: str
    rows: list[Row]
    chosen: Row | None
    why: str

    @property
    def advice(self) -> str:
        """The recommendation and its reasons, in whole sentences."""
        if self.chosen:
            return f"★ For {self.title}, serve {self.chosen.name}. {self.why}"
        return f"For {self.title}, nothing is recommended. {self.why}"


def compare(results: dict[Path, Result]) -> list[Row]:
    """Takes results by their run folder, and returns a row for each."""
    results = {folder: for_sharing(result, quote_text=True) for folder, result in results.items()}
    name_counts = Counter(folder.name for folder in results)
    names = {}
    by_model: dict[str, dict[Path, Result]] = defaultdict(dict)
    for folder, result in results.items():
        by_model[result.which_model][folder] = result
        names[folder] = folder.name
        if name_counts[folder.name] > 1:
            names[folder] = str(folder.relative_to(os.path.commonpath(list(results))))
    rows: dict[Path, Row] = {}
    for runs in by_model.values():
        rows.update(_rows_of_one_model(runs, names))
    return [rows[folder] for folder in results]


def _rows_of_one_model(runs: dict[Path, Result], names: dict[Path, str]) -> Iterator[tuple[Path, Row]]:
    # A checkpoint that was measured for no GPU joins its model's other runs, if those are all for one.
    named = {result.gpu for result in runs.values()} - {ANY_GPU.name}
    by_gpu: dict[str, dict[Path, Result]] = defaultdict(dict)
    for folder, result in runs.items():
        by_gpu[min(named) if len(named) == 1 else result.gpu][folder] = result

    measured = [result for result in runs.values() if result.fidelity.kl is not None]
    usual = max(measured, key=lambda one: sum(on_one_text(one, other) for other in measured), default=None)
    for gpu, rivals in by_gpu.items():
        recommendation = recommend(rivals, names, gpu)
        for folder, result in rivals.items():
            warning = None
            if usual and result.fidelity.kl is not None and not on_one_text(result, usual):
                warning = f"Its KL divergence is not comparable, since it is of another text. {measured_on(result)}"
            yield folder, Row(names[folder], folder, result, is_best(result, runs.values()), recommendation, warning)


def groups_of(rows: list[Row]) -> list[Group]:
    """Returns the rows by model and GPU. A group's title names its model only if there are several."""
    members: dict[Recommendation, list[Row]] = defaultdict(list)
    for row in rows:
        members[row.recommendation].append(row)
    has_several_models = len({row.result.which_model for row in rows}) > 1
    groups = []
    for recommendation, its_rows in members.items():
        title = recommendation.gpu
        if has_several_models:
            title = f"{recommendation.model} on {title}"
        chosen = next((row for row in its_rows if row.is_recommended), None)
        groups.append(Group(title, its_rows, chosen, recommendation.why))
    return groups


def filled_columns(rows: list[Row]) -> Cells:
    """Returns the table's header and cells, without the columns that no run fills."""
    return without_empty_columns(HEADER, [row.cells() for row in rows])


def show_comparison(out: Console, rows: list[Row]) -> None:
    """Prints the runs to `out` as a table, with each run's note and the recommendations."""
    out.print(table(*filled_columns(rows), numeric_from=2), soft_wrap=False)
    for row in rows:
        if row.note:
            out.print(inert(f"{row.name}: {row.note}"), style="yellow")
    for group in groups_of(rows):
        out.print(f"\n{inert(group.advice)}", style="green" if group.chosen else "yellow")


def as_markdown(rows: list[Row]) -> str:
    """Returns the runs as a Markdown table, with a column for their notes, and then the recommendations."""
    header, cells = filled_columns(rows)
    with_notes = [[*line, row.note or ""] for line, row in zip(cells, rows, strict=True)]
    advice = [f"{in_markdown(group.advice)}\n" for group in groups_of(rows)]
    return "\n".join([markdown_table([*header, "note"], with_notes), *advice])


def as_csv(rows: list[Row]) -> str:
    """Returns the runs' figures as CSV, under a header line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0].figures().keys())
    writer.writerows(map(_not_a_formula, row.figures().values()) for row in rows)
    return text.getvalue()


def _not_a_formula(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet show the text, not run it."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(_FORMULA_STARTS):
        return "'" + inert(value)
    return inert(value)
