"""hyperquant evaluate RUN [KEY=VALUE…], evaluate ID|DIR --source ID|DIR [KEY=VALUE…] and bench RUN [KEY=VALUE…]"""

from pathlib import Path

from hyperquant.cli.arguments import Parser, parser_for, with_config_dir
from hyperquant.cli.quantize import show
from hyperquant.config import overrides
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE, RESULT, export_of, read_result
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.provenance import require_same_recipe
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.jobs.start import bench_again, evaluate_again, evaluate_checkpoint
from hyperquant.model.files import CONFIG

_FOR_EVALUATE = ("recipe.evaluation.", "recipe.device", "task_dir")
_FOR_A_NEW_RUN = ("output_dir", "overwrite", "gpu", "engine", "tp", "context")
_FOR_BENCH = ("bench.", "engine", "tp", "dp", "gpu")
_FOR_ANY_VERB = (
    "recipe.model",
    "recipe.base_model",
    "recipe.base_revision",
    "source_url",
    "export_url",
    "engine_path",
    "engine_args",
    "llamacpp_dir",
    "trust_remote_code",
    "quote_text",
)


def evaluate(words: list[str]) -> int:
    """Evaluates the finished run or the checkpoint that `words` name, prints the result, and returns the exit code."""
    parser = _parser_with_run(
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
    if (arguments.source or arguments.revision) and is_a_run:
        fix = "Leave --source out. For a source that moved, set recipe.model."
        raise RequestError(Problem(str(folder), "It is a run's folder, which knows its source.", fix))
    if arguments.source:
        _require_allowed(arguments.overrides, (*_FOR_EVALUATE, *_FOR_A_NEW_RUN))
        settings = with_config_dir(arguments.overrides, arguments.config_dir)
        source = {"model": arguments.source, "revision": arguments.revision}
        result = evaluate_checkpoint(request_from(settings, recipe_keys=source, checkpoint=arguments.run), Progress())
    elif (folder / CONFIG).is_file() and not is_a_run and not (folder.parent / RESULT).is_file():
        fix = "Name the model that it was made from, with --source ID or --source DIR."
        raise RequestError(Problem(str(folder), "It is a checkpoint, and no run's folder.", fix))
    else:
        result = evaluate_again(*read_run(folder, arguments.overrides, _FOR_EVALUATE, arguments.config_dir), Progress())
    show(result)
    return result.exit_code


def bench(words: list[str]) -> int:
    """Benchmarks the finished run that `words` name, prints its result, and returns the exit code."""
    purpose = "Serve a run's source and its export, and measure both."
    arguments = _parser_with_run("bench", purpose, "bench.concurrency=[1,8]").parse_intermixed_args(words)
    request, earlier = read_run(absolute(arguments.run), arguments.overrides, _FOR_BENCH, arguments.config_dir)
    show(bench_again(request, earlier, Progress()))
    return 0


def _parser_with_run(verb: str, purpose: str, example: str, run_help: str = "the run's folder") -> Parser:
    """Returns a parser for `RUN [KEY=VALUE…]`. `purpose` and `example` go into the verb's help."""
    parser = parser_for(verb, purpose)
    parser.add_config_dir()
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_overrides(f"such as '{example}'")
    return parser


def read_run(run: Path, words: list[str], keys: tuple[str, ...], config_dir: str | None) -> tuple[Request, Result]:
    """Returns the run's own request with the overrides in `words`, and its result.

    `keys` are those that the verb lets the user set; one that ends in a dot is a whole section.
    """
    RunFolder(run).finish_publishing()
    earlier = read_result(run)
    if not export_of(earlier, run).is_dir():
        if earlier.checkpoint:
            fix = "Measure it anew, with `hyperquant evaluate DIR --source M`."
            raise RequestError(Problem(str(run), f"Its checkpoint is no longer in {earlier.model_path}.", fix))
        raise RequestError(Problem(str(run), "This run has no model.", "Run its job again."))
    saved = SavedRecipe.read(run)
    require_same_recipe(earlier, saved.recipe)
    _require_allowed(words, keys)

    gpu = overrides.for_gpu(earlier.gpu, earlier.gpu_profile)
    if "gpu" in overrides.split(words)[0]:
        gpu = with_config_dir([], config_dir)
    as_it_was_run = [
        f"recipe={run / RECIPE}",
        *gpu,
        f"engine={earlier.engine}",
        f"tp={earlier.tp}",
        f"dp={saved.command.get('dp', 1)}",
        f"context={earlier.context or 'null'}",
        f"allow_emulated={earlier.allow_emulated}",
    ]
    checkpoint = earlier.model_path if earlier.checkpoint else None
    return request_from([*as_it_was_run, *words, f"output_dir={run}"], checkpoint=checkpoint), earlier


def _require_allowed(words: list[str], keys: tuple[str, ...]) -> None:
    """Raises RequestError if the words set any but these keys, and those that all such verbs take."""
    allowed = (*keys, *_FOR_ANY_VERB)
    given, _ = overrides.split(words)
    refused = [key for key in given if not key.removeprefix("~").startswith(allowed)]
    if refused:
        fix = f"Only these can be set: {', '.join(allowed)}."
        raise RequestError(*(Problem(key, "It would not change a model that is made already.", fix) for key in refused))
