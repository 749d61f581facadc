"""hyperquant recipe=… gpu=…, and with -m a sweep"""

import os
from pathlib import Path

from hyperquant.cli import json_output
from hyperquant.config.compose import request_from
from hyperquant.core.console import console, inert
from hyperquant.core.log import libraries_logged_to
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.jobs.launch import place_in_launcher
from hyperquant.jobs.start import run_job
from hyperquant.report.terminal import show_result, show_understood

_STATUS_BY_EXIT_CODE = {0: "done", 2: "refused", 3: "failed", 4: "gate_missed"}


def one_job(words: list[str]) -> int:
    """Runs the job that the overrides in `words` describe, prints its result, and returns the exit code."""
    request = request_from(words)
    progress = Progress()
    place = place_in_launcher(request)
    # Under torchrun or Slurm, only the first worker prints, and its exit code is the job's.
    if place and place.rank > 0:
        json_output.offer(json_output.NO_DOCUMENT)
        with libraries_logged_to(Path(os.devnull), progress.console):
            from hyperquant.jobs.worker import follow

            follow(place)
        return 0

    show_understood(console(), request)
    if place:
        with libraries_logged_to(Path(os.devnull), progress.console):
            from hyperquant.jobs.worker import Leader
        with Leader(place).joined() as leader:
            result = run_job(request.model_copy(update={"workers": place.count}), progress, leader)
    else:
        result = run_job(request, progress)
    show(result)
    return result.exit_code


def show(result: Result) -> None:
    """Prints a run's result, which under --json is also the command's document."""
    show_result(console(), result)
    json_output.offer(result.model_dump(mode="json"))


def sweep(words: list[str]) -> int:
    """Runs every combination of the overrides in `words`, prints the comparison, and returns the exit code."""
    from hyperquant.jobs.sweep.sweep import Sweep
    from hyperquant.report.comparison import show_comparison

    jobs = Sweep(words)
    rows, exit_code = jobs.run()
    show_comparison(console(), rows)
    console().print(f"\nReport: {inert(jobs.report)}")
    # Each run has the figures of `compare --json`, and its whole result.
    runs = [row.figures() | {"result": row.result.model_dump(mode="json")} for row in rows]
    status = _STATUS_BY_EXIT_CODE[exit_code]
    json_output.offer({"status": status, "folder": jobs.folder, "report": jobs.report, "runs": runs})
    return exit_code
