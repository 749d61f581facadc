"""Gives a sweep job the export of another, so that it is made once."""

import os
import shutil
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

# The fields of a result that hold on any GPU.
_OF_THE_EXPORT = ("size", "calibration", "layer_errors", "texts", "evidence_is_text_only", "largest_activation")
_OF_ITS_FILES = ("files_left_out", "source_checksums", "export_checksums")


def reuse_export(verdict: Verdict, original: RunFolder, original_warnings: list[str], is_measured: bool) -> Result:
    """Gives the job in `verdict` the export of `original` and, if it `is_measured`, its figures. Returns its result.

    The two jobs differ only in their GPU, so the `original_warnings` of its plan give way to this job's own.
    """
    assert verdict.plan is not None
    request = verdict.plan.request
    earlier = open_result(original.path)
    job = Job(request, RunFolder(absolute(str(request.output_dir))), Progress(), verdict.plan.source)
    of_its_gpu = {*map(without_folders, original_warnings), overflow_warning(earlier)}
    job.progress.warnings = [*verdict.warnings, *(each for each in earlier.warnings if each not in of_its_gpu)]

    with job.folder.claimed(request.model_copy(update={"overwrite": True})):
        job.folder.begin_work(None)
        # copytree would also copy the folders' modes, which a bucket refuses.
        for file in earlier.export_files:
            (job.folder.draft / file).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(original.model / file, job.folder.draft / file)
        if is_measured and (original.path / SCORES).exists():
            shutil.copyfile(original.path / SCORES, job.folder.work / SCORES)
        job.note(**{field: getattr(earlier, field) for field in (*_OF_THE_EXPORT, *_OF_ITS_FILES)})
        job.note(shares_export_with=str(original.path), emulated=verdict.plan.is_emulated)
        if not is_measured:
            job.publish()
            return job.result
        job.note(fidelity=earlier.fidelity, recovery=earlier.recovery, answers=earlier.answers, server=earlier.server)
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
