"""hyperquant -m KEY=A,B …"""

from typing import Any

from hyperquant.cli import json_output
from hyperquant.core.console import console, inert
from hyperquant.jobs.sweep.sweep import Sweep
from hyperquant.report.comparison import Row, show_comparison

_STATUS_BY_EXIT_CODE = {0: "done", 2: "refused", 3: "failed", 4: "gate_missed"}


def main(words: list[str]) -> int:
    """Runs every combination of the overrides in `words`, prints the comparison, and returns the exit code."""
    sweep = Sweep(words, console(stderr=True))
    rows, exit_code = sweep.run()
    show_comparison(console(), rows)
    console().print(f"\nReport: {inert(sweep.report)}")
    json_output.offer(_document(sweep, rows, exit_code))
    return exit_code


def _document(sweep: Sweep, rows: list[Row], exit_code: int) -> dict[str, Any]:
    """Each run has the figures of `compare --json`, and its whole result."""
    runs = []
    for row in rows:
        runs.append(row.figures() | {"result": row.result.model_dump(mode="json")})
    return {"status": _STATUS_BY_EXIT_CODE[exit_code], "folder": sweep.folder, "report": sweep.report, "runs": runs}
