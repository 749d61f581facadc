"""hyperquant recipe=… gpu=…"""

from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.start import run_job
from hyperquant.report.terminal import show_result, show_understood


def main(words: list[str]) -> int:
    """Runs the job that the overrides in `words` describe, prints its result, and returns the exit code."""
    request = request_from(words)
    show_understood(console(), request)
    result = run_job(request, Progress(console(stderr=True)))
    show_result(console(), result)
    return result.exit_code
