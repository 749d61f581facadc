"""hyperquant bench RUN [KEY=VALUE…]"""

from hyperquant.cli import json_output
from hyperquant.cli.finished_run import parser_with_run, read_run
from hyperquant.core.console import console
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.jobs.start import bench_again
from hyperquant.report.terminal import show_result


def main(words: list[str]) -> int:
    """Benchmarks the finished run that `words` name, prints its result, and returns the exit code."""
    purpose = "Serve a run's source and its export, and measure both."
    arguments = parser_with_run("bench", purpose, "bench.concurrency=[1,8]").parse_intermixed_args(words)
    keys = ("bench.", "engine", "tp", "dp", "gpu")
    request, earlier = read_run(absolute(arguments.run), arguments.overrides, keys, arguments.config_dir)
    result = bench_again(request, earlier, Progress(console(stderr=True)))
    show_result(console(), result)
    json_output.offer(result.model_dump(mode="json"))
    return 0
