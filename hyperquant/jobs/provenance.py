"""Tells whether a finished run's source and export are still those that it verified."""

from pathlib import Path

from hyperquant.config.schema import Recipe
from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.private import last_name
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.model.checkpoint import Checkpoint, SourceChanged
from hyperquant.model.files import is_for_people
from hyperquant.model.identity import checksums, checksums_in

NAME_THE_SOURCE = "Name the model that it was made from with recipe.model=, or quantize the new one."
NO_CHECKSUMS = "This run is of version 0.2 and has no checksums, so a change to its source may go unnoticed."


def export_checksums(model: Path) -> dict[str, str]:
    """The checksum of each file in an export's folder that an engine may read."""
    files = []
    for path in sorted([*model.iterdir(), *model.glob("additional_chat_templates/*")]):
        if path.is_file() and not path.name.startswith(".") and not is_for_people(path.name):
            files.append(path.relative_to(model).as_posix())
    return checksums_in(model, files)


def require_same_source(result: Result, source: Checkpoint) -> None:
    """Raises RequestError if the run's result has checksums of its source, and this one has others."""
    if not result.source_checksums:
        return
    changed = _changed_files(result.source_checksums, checksums(source), source)
    if changed:
        message = f"{source.name} is not the source of this run: {some(changed)} changed since it was quantized."
        raise RequestError(Problem("model", message, NAME_THE_SOURCE))


def require_unchanged_source(result: Result, source: Checkpoint) -> None:
    """Raises SourceChanged if a file of the source is not as it was when the job took its checksums."""
    now = checksums(source)
    for file in _changed_files(result.source_checksums or now, now, source):
        raise SourceChanged(source.name, file)


def recipe_key(recipe: Recipe) -> str:
    """A digest of what a recipe says of the weights. Its files may move, and its evaluation may be done again."""
    free = {"description", "evaluation", "digests", "device", "base_model", "base_revision"}
    settings = recipe.model_dump(mode="json", exclude=free)
    settings["calibration"]["dataset"] = last_name(recipe.calibration.dataset)
    if not recipe.revision:
        del settings["model"]
    return digest(settings)


def require_same_recipe(result: Result, recipe: Recipe) -> None:
    """Raises RequestError if the run's recipe.yaml, which holds `recipe`, no longer says how its model was made."""
    if recipe.scheme != result.scheme or result.recipe_key not in (None, recipe_key(recipe)):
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


def _changed_files(then: dict[str, str], now: dict[str, str], source: Checkpoint) -> list[str]:
    # A source that is one file may have been renamed.
    if source.file_format and list(then.values()) == list(now.values()):
        return []
    return [file for file in then | now if then.get(file) != now.get(file)]
