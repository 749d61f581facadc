"""Verifies a checkpoint that is made already, whoever made it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.config.catalog import Gpu
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.run_files import MODEL, read_result
from hyperquant.formats import all_formats
from hyperquant.formats.findings import CheckReport
from hyperquant.jobs.folder import servable
from hyperquant.jobs.provenance import changed_in_export
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import expanded
from hyperquant.model.files import CONFIG
from hyperquant.model.locate import with_weights

_OTHER_FORMAT = "It is not a Quark checkpoint, nor compressed-tensors."


def check_checkpoint(
    folder: Path, source: Checkpoint | None, engine_name: str, tp: int, gpu: Gpu | None
) -> CheckReport:
    """Returns the faults of the checkpoint in `folder`, and the checks that need a source or a GPU which is None.

    The source's weights are fetched, if they are on the hub.
    """
    if source:
        source = with_weights(expanded(source))
    for export_format in all_formats().values():
        report = export_format.check(folder, source, catalog.engine(engine_name), tp, gpu)
        if report:
            named = {fault.where for fault in report.faults}
            faults = (*report.faults, *(fault for fault in _changes_since_its_run(folder) if fault.where not in named))
            return replace(report, ok=not faults, faults=faults)
    raise RequestError(Problem(str(folder), _OTHER_FORMAT, "See what it is with `hyperquant inspect`."))


def _changes_since_its_run(folder: Path) -> list[Problem]:
    """If the checkpoint lies in a run's folder, a fault for each file that is not as that run verified it."""
    changed: tuple[str, ...] = ()
    if folder.name == MODEL:
        with suppress(RequestError):
            changed = changed_in_export(read_result(folder.parent), folder)
    message = "It has changed since its run verified it."
    return [Problem(file, message, "Restore it, or quantize the model again.") for file in changed]


def checkpoint_folder(folder: Path) -> Path:
    """Returns the export inside a run's folder, and any other folder as it is."""
    export = servable(folder / MODEL)
    if export.is_file():
        fix = "The job that made it has verified it. See that run's report.html."
        raise RequestError(Problem(str(export), _OTHER_FORMAT, fix))
    return folder / MODEL if (folder / MODEL / CONFIG).is_file() else folder
