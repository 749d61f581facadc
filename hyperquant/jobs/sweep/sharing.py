"""Gives a sweep job the export of another, so that it is made once."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hyperquant.analysis.remedy import with_remedy
from hyperquant.core.locations import absolute
from hyperquant.core.private import without_folders
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import SCORES
from hyperquant.jobs.folder import RunFolder, is_weight_file
from hyperquant.jobs.job import Job, overflow_warning
from hyperquant.jobs.migration import open_result
from hyperquant.planning.verdict import Verdict


def reuse_export(
    verdict: Verdict, original: RunFolder, original_plan_warnings: Sequence[str], progress: Progress, is_measured: bool
) -> Result:
    """Gives the job in `verdict` the export of `original` and, if it `is_measured`, its figures. Returns its result.

    The two jobs differ only in their GPU, so the warnings about the original's GPU give way to this job's own.
    """
    assert verdict.plan is not None
    request = verdict.plan.request
    earlier = open_result(original.path)
    job = Job(request, RunFolder(absolute(str(request.output_dir))), progress, verdict.plan.source)

    progress.warnings = list(verdict.warnings)
    for warning in earlier.warnings:
        if warning not in map(without_folders, original_plan_warnings) and warning != overflow_warning(earlier):
            progress.warnings.append(warning)

    with job.folder.claimed(request.model_copy(update={"overwrite": True})):
        job.folder.begin_work(None)
        # copytree would also copy the folders' modes, which a bucket refuses.
        for file in earlier.export_files:
            (job.folder.draft / file).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(original.model / file, job.folder.draft / file)
        if is_measured and (original.path / SCORES).exists():
            shutil.copyfile(original.path / SCORES, job.folder.work / SCORES)
        job.note(
            size=earlier.size,
            calibration=earlier.calibration,
            shares_export_with=str(original.path),
            layer_errors=earlier.layer_errors,
            texts=earlier.texts,
            evidence_is_text_only=earlier.evidence_is_text_only,
            largest_activation=earlier.largest_activation,
            files_left_out=earlier.files_left_out,
            source_checksums=earlier.source_checksums,
            export_checksums=earlier.export_checksums,
            emulated=verdict.plan.is_emulated,
        )
        if not is_measured:
            job.publish()
            return job.result
        job.note(fidelity=earlier.fidelity, recovery=earlier.recovery)
        if earlier.losses:
            job.note(losses=with_remedy(earlier.losses, verdict.plan))
        job.publish()
        job.advise()
        job.record(status=earlier.status, error=earlier.error, unfinished=None)
    return job.result


def _link_or_copy(source: Path, target: Path) -> None:
    """Weights are hard-linked, to take no more disk. Other files are copied."""
    if is_weight_file(source):
        # Not every file system has hard links.
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)
