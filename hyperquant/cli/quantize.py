"""hyperquant recipe=… gpu=…"""

import os
from pathlib import Path

from hyperquant.cli import json_output
from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.log import libraries_logged_to
from hyperquant.core.progress import Progress
from hyperquant.jobs.launch import place_in_launcher
from hyperquant.jobs.start import run_job
from hyperquant.report.terminal import show_result, show_understood


def main(words: list[str]) -> int:
    """Runs the job that the overrides in `words` describe, prints its result, and returns the exit code."""
    request = request_from(words)
    progress = Progress(console(stderr=True))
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
    show_result(console(), result)
    json_output.offer(result.model_dump(mode="json"))
    return result.exit_code
