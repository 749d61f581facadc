"""hyperquant evaluate RUN [KEY=VALUE…]"""

from hyperquant.cli import json_output
from hyperquant.cli.finished_run import read_run
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.start import evaluate_again
from hyperquant.report.terminal import show_result


def main(words: list[str]) -> int:
    """Evaluates the finished run that `words` name, prints its result, and returns the exit code."""
    request, earlier = read_run(
        words,
        verb="evaluate",
        purpose="Measure a run's model again, without quantizing it again.",
        example="recipe.evaluation.tasks=[gsm8k]",
        keys=("recipe.evaluation.", "recipe.device", "task_dir"),
    )
    result = evaluate_again(request, earlier, Progress(console(stderr=True)))
    show_result(console(), result)
    json_output.offer(result.model_dump(mode="json"))
    return result.exit_code
