"""What a failure costs of a job's unfinished work."""

import errno

import pytest

from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.progress import Progress
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.job import FaultyExport, Job


@pytest.fixture(scope="module")
def job_request():
    return request_from(["recipe=fp8", "gpu=mi300x", "model=source", "output_dir=run"])


@pytest.mark.parametrize("stage", ["Quantizing", "Verifying"])
@pytest.mark.parametrize(
    ("error", "is_kept"),
    [
        (FaultyExport(Problem("lm_head.weight", "It is wrong.")), False),
        (OSError(errno.ENOSPC, "Kein Platz mehr"), False),
        (RunError(Problem("lm_head.weight", "It is wrong.")), True),
        (RunError(Problem("disk", "The disk is full.")), True),
        (RuntimeError("No space left on device"), True),
        (OSError(errno.EIO, "Input/output error", "/mnt/disk1/run"), True),
        (MemoryError(), True),
        (KeyboardInterrupt(), True),
    ],
    ids=repr,
)
def test_only_a_faulty_export_or_a_full_disk_drops_the_work(error, is_kept, stage, job_request):
    folder = RunFolder.for_request(job_request)
    with folder.claimed(job_request):
        folder.begin_work("the settings")
        (folder.work / "block").write_text("an hour's work")
        job = Job(job_request, folder, Progress(console()))
        job.progress.current_stage = stage
        job.fail(error)
    assert (folder.work / "block").exists() == is_kept
    assert job.result.status == "failed"
