"""hyperquant -m KEY=A,B …"""

from hyperquant.cli import json_output
from hyperquant.core.console import console, inert
from hyperquant.jobs.sweep.sweep import Sweep
from hyperquant.report.comparison import show_comparison

_STATUS_BY_EXIT_CODE = {0: "done", 2: "refused", 3: "failed", 4: "gate_missed"}


def main(words: list[str]) -> int:
    """Runs every combination of the overrides in `words`, prints the comparison, and returns the exit code."""
    sweep = Sweep(words, console(stderr=True))
    rows, exit_code = sweep.run()
    show_comparison(console(), rows)
    console().print(f"\nReport: {inert(sweep.report)}")
    # Each run has the figures of `compare --json`, and its whole result.
    runs = [row.figures() | {"result": row.result.model_dump(mode="json")} for row in rows]
    status = _STATUS_BY_EXIT_CODE[exit_code]
    json_output.offer({"status": status, "folder": sweep.folder, "report": sweep.report, "runs": runs})
    return exit_code
