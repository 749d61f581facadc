"""Gives a cell the export of another, so that it is made once."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import SCORES, read_result
from hyperquant.jobs.folder import WEIGHT_SUFFIXES, RunFolder
from hyperquant.jobs.job import Job
from hyperquant.planning.verdict import Verdict


def adopt(verdict: Verdict, twin: RunFolder, twins_warnings: Sequence[str], progress: Progress) -> Result:
    """Takes the export and the measurements of a job that differs only in its GPU."""
    assert verdict.plan is not None
    request, earlier = verdict.plan.request, read_result(twin.path)
    job = Job(request, RunFolder(absolute(str(request.output_dir))), progress)
    progress.warnings = [*verdict.warnings, *(text for text in earlier.warnings if text not in twins_warnings)]
    with job.folder.claimed(request.model_copy(update={"overwrite": True})):
        job.folder.begin_work(None)
        shutil.copytree(twin.model, job.folder.draft, copy_function=_link_weights)
        if (twin.path / SCORES).exists():
            shutil.copyfile(twin.path / SCORES, job.folder.work / SCORES)
        job.note(
            **{key: getattr(earlier, key) for key in ("size", "calibration", "fidelity", "recovery", "layer_errors")}
        )
        job.publish()
        job.record(status=earlier.status, error=earlier.error, shares_export_with=str(twin.path))
    return job.result


def _link_weights(source: str, target: str) -> None:
    if source.endswith(WEIGHT_SUFFIXES):
        # Not every file system has hard links.
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)
