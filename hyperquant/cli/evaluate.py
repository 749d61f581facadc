"""hyperquant evaluate RUN [KEY=VALUE…]"""

from hyperquant.cli.finished_run import read_run
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.start import evaluate_again
from hyperquant.report.terminal import show_result


def main(words: list[str]) -> int:
    request, earlier = read_run(
        words,
        "evaluate",
        "Measure a run's model again, without quantizing it again.",
        "recipe.evaluation.tasks=[gsm8k]",
        ("recipe.evaluation.", "recipe.device", "task_dir"),
    )
    result = evaluate_again(request, earlier, Progress(console(stderr=True)))
    show_result(console(), result)
    return result.exit_code
