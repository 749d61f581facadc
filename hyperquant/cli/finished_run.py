"""What the verbs that measure a finished run have in common."""

from pathlib import Path

from hyperquant.cli.arguments import Parser, parser_for, with_config_dir
from hyperquant.config import overrides
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE, export_of, read_result
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.provenance import require_same_recipe
from hyperquant.jobs.saved_recipe import SavedRecipe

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


def parser_with_run(verb: str, purpose: str, example: str, run_help: str = "the run's folder") -> Parser:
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
    require_allowed(words, keys)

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


def require_allowed(words: list[str], keys: tuple[str, ...]) -> None:
    """Raises RequestError if the words set any but these keys, and those that all such verbs take."""
    allowed = (*keys, *_FOR_ANY_VERB)
    given, _ = overrides.split(words)
    refused = [key for key in given if not key.removeprefix("~").startswith(allowed)]
    if refused:
        fix = f"Only these can be set: {', '.join(allowed)}."
        raise RequestError(*(Problem(key, "It would not change a model that is made already.", fix) for key in refused))
