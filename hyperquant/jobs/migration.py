"""All that hyperquant knows of the runs and sweeps that earlier versions stored.

Version 0.2 kept no checksums, did not check that an engine finds each layer, and keyed its sweeps otherwise. Neither it
nor 0.3 listed all of an export's files.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hyperquant.config import catalog
from hyperquant.config.portable import with_relative_paths
from hyperquant.core.cache import digest, file_digest
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.files import files_under
from hyperquant.core.result import Result
from hyperquant.core.run_files import MODEL, read_result
from hyperquant.formats import format_named
from hyperquant.jobs.provenance import NAME_THE_SOURCE, export_key
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import CONFIG, INDEX, is_for_people, is_for_serving
from hyperquant.model.identity import identity
from hyperquant.planning.plan import Plan

if TYPE_CHECKING:
    from hyperquant.formats.exporter import Exporter

WITHOUT_CHECKSUMS = "of version 0.2 and has no checksums"
NO_CHECKSUMS = f"This run is {WITHOUT_CHECKSUMS}, so a change to its source may go unnoticed."
_OTHER_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data)(\.index\.json)?$")


def open_result(folder: Path) -> Result:
    """Returns a run's result as this version would have written it, or raises RequestError if there is none."""
    result = read_result(folder)
    if result.export_files or not result.model_path or result.status == "skipped":
        return result
    files = tuple(file for file in files_under(folder / MODEL) if _was_written(file, result))
    return result.model_copy(update={"export_files": files})


def open_recipe(folder: Path, result: Result) -> SavedRecipe:
    """Returns the recipe of the run with this result. Version 0.2 wrote absolute paths, and no digests of the files."""
    saved = SavedRecipe.read(folder)
    names_local_files = with_relative_paths(saved.recipe, None) != saved.recipe
    is_of_0_2 = not result.export_checksums and saved.recipe.digests is None
    return replace(saved, takes_digests=not (is_of_0_2 and names_local_files))


def migrated_key(stored: str | None, run: Path, plan: Plan) -> str | None:
    """Returns the key that this version would have stored for a sweep's run, given the `stored` one and its plan.

    The export of an earlier version loses its key if the engine would misread it. Unless the request allows
    overwriting it, that raises RequestError.
    """
    if stored is None or not (run / MODEL).exists():
        return stored
    key = export_key(plan)
    if stored != key and stored not in _earlier_keys(plan):
        return stored
    faults: list[Problem] = []
    with suppress(RequestError):
        # An export with checksums has passed this check when it was verified.
        if not read_result(run).export_checksums:
            export_format = format_named(plan.recipe.format.name)
            faults = export_format.misread_layers(run / MODEL, catalog.engine(plan.request.engine))
    if faults and not plan.request.overwrite:
        message = f"An earlier version made {run / MODEL}, with a fault in {faults[0].where}. {faults[0].message}"
        raise RequestError(Problem("output_dir", message, "Do not serve it. Add overwrite=true to make it again."))
    return None if faults else key


def _earlier_keys(plan: Plan) -> Iterator[str]:
    """Yields the keys under which earlier sweeps stored the plan's export."""
    request = plan.request_as_given
    options = request.recipe.evaluation
    # There was neither `backend: auto` nor `chat_template: null`.
    defaults: dict[str, object] = {"chat_template": bool(options.chat_template)}
    if options.backend == "auto":
        defaults["backend"] = "transformers"
    recipe = request.recipe.model_copy(update={"evaluation": options.model_copy(update=defaults)})
    earlier = replace(plan, request=request.model_copy(update={"recipe": recipe}), choices=None)
    yield export_key(earlier)
    yield export_key(earlier, _earlier_identity)


def _was_written(file: str, result: Result) -> bool:
    """Whether a job whose result has no `export_files` wrote this file of model/."""
    if result.export_checksums:
        return file in result.export_checksums or is_for_people(file)
    is_a_shard = re.fullmatch(r"model-\d+-of-\d+\.safetensors", file) or f"{MODEL}/{file}" in str(result.model_path)
    return bool(is_a_shard) or file in (CONFIG, INDEX) or is_for_serving(file) or is_for_people(file)


def require_near_its_source(exporter: "Exporter", model: Path) -> None:
    """With no checksums, an export that is far from its source gives most changes away. That raises RequestError."""
    progress, source = exporter.context.progress, exporter.plan.source
    progress.say(NO_CHECKSUMS)
    if not exporter.can_verify_later:
        return
    with progress.stage("Comparing the export with the source"):
        for fault in exporter.verify(model).faults:
            if not is_for_people(fault.where):
                message = f"{source.name} and this run's export no longer match. {fault.where}: {fault.message}"
                raise RequestError(Problem("model", message, NAME_THE_SOURCE))


def _earlier_identity(checkpoint: Checkpoint) -> str:
    """It was a SHA-256 digest, of all files that an export then kept."""
    if checkpoint.revision or checkpoint.merge:
        return identity(checkpoint)
    files = list(checkpoint.defining_files)
    for file in () if checkpoint.file_format else checkpoint.files:
        is_top_level = "/" not in file or file.startswith("additional_chat_templates/")
        if is_top_level and not file.startswith(".") and not _OTHER_WEIGHTS.search(file):
            files.append(file)
    return digest({file: file_digest(checkpoint.path(file)) for file in files})
