"""What the verbs that measure a finished run have in common."""

from hyperquant.cli.arguments import parser_for, with_config_dir
from hyperquant.config import overrides
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.core.result import Result
from hyperquant.core.run_files import MODEL, RECIPE, read_result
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


def read_run(words: list[str], verb: str, purpose: str, example: str, keys: tuple[str, ...]) -> tuple[Request, Result]:
    """Parses `RUN [KEY=VALUE…]`, and returns the run's own request with those overrides, and its result.

    `purpose` and `example` go into the verb's help. `keys` are those that the verb lets the user set; one that ends
    in a dot is a whole section.
    """
    parser = parser_for(verb, purpose)
    parser.add_config_dir()
    parser.add_argument("run", type=absolute, metavar="RUN", help="the run's folder")
    parser.add_overrides(f"such as '{example}'")
    arguments = parser.parse_intermixed_args(words)
    RunFolder(arguments.run).finish_publishing()
    earlier = read_result(arguments.run)
    if not (arguments.run / MODEL).is_dir():
        raise RequestError(Problem(str(arguments.run), "This run has no model.", "Run its job again."))
    require_same_recipe(earlier, SavedRecipe.read(arguments.run).recipe)
    _require_allowed(arguments.overrides, (*keys, *_FOR_ANY_VERB))

    gpu = overrides.for_gpu(earlier.gpu, earlier.gpu_profile)
    if "gpu" in overrides.split(arguments.overrides)[0]:
        gpu = with_config_dir([], arguments.config_dir)
    as_it_was_run = [
        f"recipe={arguments.run / RECIPE}",
        *gpu,
        f"engine={earlier.engine}",
        f"tp={earlier.tp}",
        f"context={earlier.context or 'null'}",
        f"allow_emulated={earlier.allow_emulated}",
    ]
    request = request_from([*as_it_was_run, *arguments.overrides, f"output_dir={arguments.run}"])
    return request, earlier


def _require_allowed(words: list[str], allowed: tuple[str, ...]) -> None:
    given, _ = overrides.split(words)
    fix = f"Only these can be set: {', '.join(allowed)}."
    problems = []
    for key in given:
        if not key.removeprefix("~").startswith(allowed):
            problems.append(Problem(key, "It would not change a model that is made already.", fix))
    if problems:
        raise RequestError(*problems)
