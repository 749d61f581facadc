"""Tells whether work is still that of the same recipe, source and export, by their digests and checksums."""

from collections.abc import Callable
from pathlib import Path

from hyperquant.config.digests import TEXT_KEYS, content_digest
from hyperquant.config.schema import Recipe
from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.locations import absolute
from hyperquant.core.private import last_name
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.model.checkpoint import Checkpoint, SourceChanged
from hyperquant.model.files import is_for_people
from hyperquant.model.identity import checksums, identity
from hyperquant.planning.plan import Plan

NAME_THE_SOURCE = "Name the model that it was made from with recipe.model=, or quantize the new one."


def export_checksums(model: Path) -> dict[str, str]:
    """The checksum of each file in an export's folder that an engine may read."""
    found = {}
    for path in sorted([*model.iterdir(), *model.glob("additional_chat_templates/*")]):
        if path.is_file() and not path.name.startswith(".") and not is_for_people(path.name):
            found[path.relative_to(model).as_posix()] = cache.cached_checksum(path)
    return found


def require_same_source(result: Result, source: Checkpoint) -> None:
    """Raises RequestError if the run's result has checksums of its source, and this one has others."""
    changed = _changed_in_source(result, source)
    if changed:
        message = f"{source.name} is not the source of this run: {some(changed)} changed since it was quantized."
        raise RequestError(Problem("model", message, NAME_THE_SOURCE))


def require_unchanged_source(result: Result, source: Checkpoint) -> None:
    """Raises SourceChanged if a file of the source is not as it was when the job took its checksums."""
    for file in _changed_in_source(result, source):
        raise SourceChanged(source.name, file)


def recipe_key(recipe: Recipe) -> str:
    """A digest of what a recipe says of the weights. Its files may move, and its evaluation may be done again."""
    free = {"description", "evaluation", "digests", "device", "base_model", "base_revision"}
    settings = recipe.model_dump(mode="json", exclude=free)
    settings["calibration"]["dataset"] = last_name(recipe.calibration.dataset)
    if not recipe.revision:
        del settings["model"]
    return cache.digest(settings)


def require_same_recipe(result: Result, recipe: Recipe) -> None:
    """Raises RequestError if the run's recipe.yaml, which holds `recipe`, no longer says how its model was made."""
    scheme = None if result.checkpoint else result.scheme
    if recipe.scheme != scheme or result.recipe_key not in (None, recipe_key(recipe)):
        fix = "Undo the edit; the run's report.html shows the recipe. To use the new one, run it as a job of its own."
        raise RequestError(Problem(RECIPE, "It has been edited, and is not the recipe that made this model.", fix))


def changed_in_export(result: Result, model: Path) -> tuple[str, ...]:
    """The files in the folder `model` that have changed since they were verified, and any weights that were added."""
    if not result.export_checksums:
        return ()
    now = export_checksums(model)
    changed = [file for file, then in result.export_checksums.items() if now.get(file) != then]
    added = [file for file in now if file not in result.export_checksums and file.endswith(".safetensors")]
    return (*changed, *added)


def _changed_in_source(result: Result, source: Checkpoint) -> list[str]:
    if not result.source_checksums:
        return []
    then, now = result.source_checksums, checksums(source)
    # A source that is one file may have been renamed.
    if source.file_format and list(then.values()) == list(now.values()):
        return []
    return [file for file in then | now if then.get(file) != now.get(file)]


def export_key(
    plan: Plan,
    identify: Callable[[Checkpoint], str] = identity,
    identify_text: Callable[[Path], str] = cache.file_digest,
) -> str:
    """Returns a digest of all that the plan's export and its measurements depend on. Sweeps store it."""
    request = plan.request_as_given
    recipe = request.recipe

    file_digests = []
    for text in (key.value(recipe.model_dump()) for key in TEXT_KEYS):
        # A calibration text that the job does not read need not be there.
        if text and Path(text).is_absolute() and Path(text).is_file():
            file_digests.append(identify_text(Path(text)))
    if request.task_dir and recipe.evaluation.tasks:
        file_digests += cache.task_code_digests(absolute(request.task_dir))

    settings = [recipe.model_dump(mode="json"), request.engine, request.tp, request.engine_args]
    if plan.kept_key:
        settings.append(plan.kept_key)
    if recipe.goal:
        # What meets a goal depends on the GPU.
        settings += [request.gpu.model_dump(mode="json"), request.context, request.allow_emulated]
    return cache.digest([settings, identify(plan.source), file_digests])


def job_key(plan: Plan, command: str | None = None) -> str:
    """Returns a digest that is the same only for the same source and `command_key`, which may be given."""
    return cache.digest([command or command_key(plan), identity(plan.source)])


def command_key(plan: Plan) -> str:
    """Returns a digest of the command, its texts and tasks as they now are, and the libraries. It reads no weights."""
    key = export_key(plan, identify=lambda _source: "", identify_text=content_digest)
    return cache.digest([key, plan.request.gpu.name, plan.request.context, cache.versions()])
