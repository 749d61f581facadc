"""hyperquant evaluate RUN [KEY=VALUE…], or hyperquant evaluate ID|DIR --source ID|DIR [KEY=VALUE…]"""

from hyperquant.cli import json_output
from hyperquant.cli.arguments import with_config_dir
from hyperquant.cli.finished_run import parser_with_run, read_run, require_allowed
from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.run_files import RESULT
from hyperquant.jobs.start import evaluate_again, evaluate_checkpoint
from hyperquant.model.files import CONFIG
from hyperquant.report.terminal import show_result

_KEYS = ("recipe.evaluation.", "recipe.device", "task_dir")
_KEYS_OF_A_NEW_RUN = ("output_dir", "overwrite", "gpu", "engine", "tp", "context")


def main(words: list[str]) -> int:
    """Evaluates the finished run or the checkpoint that `words` name, prints the result, and returns the exit code."""
    parser = parser_with_run(
        "evaluate",
        "Measure a run's model again, or anyone's quantized checkpoint, or a server that holds either.",
        "recipe.evaluation.tasks=[gsm8k]",
        run_help="a run's folder or, with --source, a checkpoint's folder or hub id",
    )
    parser.add_argument("--source", metavar="ID|DIR", help="the model that the checkpoint was made from")
    parser.add_argument("--revision", help="the source's revision on the hub")
    arguments = parser.parse_intermixed_args(words)

    folder = absolute(arguments.run)
    is_a_run = (folder / RESULT).is_file()
    progress = Progress(console(stderr=True))
    if (arguments.source or arguments.revision) and is_a_run:
        fix = "Leave --source out. For a source that moved, set recipe.model."
        raise RequestError(Problem(str(folder), "It is a run's folder, which knows its source.", fix))
    if arguments.source:
        require_allowed(arguments.overrides, (*_KEYS, *_KEYS_OF_A_NEW_RUN))
        settings = with_config_dir(arguments.overrides, arguments.config_dir)
        source = {"model": arguments.source, "revision": arguments.revision}
        result = evaluate_checkpoint(request_from(settings, recipe_keys=source, checkpoint=arguments.run), progress)
    elif (folder / CONFIG).is_file() and not is_a_run and not (folder.parent / RESULT).is_file():
        fix = "Name the model that it was made from, with --source ID or --source DIR."
        raise RequestError(Problem(str(folder), "It is a checkpoint, and no run's folder.", fix))
    else:
        result = evaluate_again(*read_run(folder, arguments.overrides, _KEYS, arguments.config_dir), progress)
    show_result(console(), result)
    json_output.offer(result.model_dump(mode="json"))
    return result.exit_code
