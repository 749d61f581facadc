"""Starts a job's workers, or finds its place among those that torchrun or Slurm has started. It imports no torch."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hyperquant.config.schema import Request
from hyperquant.core import process
from hyperquant.core.errors import Problem, RequestError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""Keeps workers on one machine from listening on any other address."""


@dataclass(frozen=True)
class Place:
    """One process among a job's workers."""

    rank: int
    count: int
    local_rank: int
    """Its number on its own machine, which is also its GPU's."""
    meeting_point: str
    """Where the workers find each other, as torch.distributed spells it."""
    is_local: bool = False
    """Whether the first worker has started the others on its own machine, with no launcher."""
    started: list["subprocess.Popen[bytes]"] = field(default_factory=list)
    """The other workers, if this process has started them."""


def place_in_launcher(request: Request) -> Place | None:
    """This process's place, if a launcher has started several of this job. Raises RequestError if the counts differ.

    Slurm's tasks may each have a job of their own, so they share one only if `workers` asks for it.
    """
    variables = os.environ
    is_asked_for = (request.workers or 1) > 1
    is_torchruns_command = "TORCHELASTIC_RUN_ID" in variables and process.is_ours and request.workers is None
    if int(variables.get("WORLD_SIZE", 1)) > 1 and "RANK" in variables and (is_asked_for or is_torchruns_command):
        rank = int(variables["RANK"])
        place = Place(rank, int(variables["WORLD_SIZE"]), int(variables.get("LOCAL_RANK", rank)), "env://")
    elif int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and is_asked_for:
        # The workers share a file system anyway, so they need no address.
        file = Path(f".hyperquant-{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}").absolute()
        rank = int(variables["SLURM_PROCID"])
        place = Place(rank, int(variables["SLURM_STEP_NUM_TASKS"]), int(variables["SLURM_LOCALID"]), f"file://{file}")
    else:
        return None
    if request.workers not in (None, place.count):
        message = f"It is {request.workers}, but the launcher has started {place.count} processes."
        raise RequestError(Problem("workers", message, f"Use workers={place.count}."))
    return place


@contextmanager
def started_here(count: int) -> Iterator[Place]:
    """Starts the other workers on this machine, yields the first one's place, and always ends them.

    They print to this process's stderr. Each writes a line once it is ready, and ends when its stdin is closed.
    """
    with ExitStack() as cleanup:
        meeting_point = f"file://{cleanup.enter_context(tempfile.TemporaryDirectory())}/store"
        place = Place(0, count, 0, meeting_point, is_local=True)
        for rank in range(1, count):
            words = [sys.executable, "-P", "-m", "hyperquant.jobs.worker", str(rank), str(count), meeting_point]
            # In a session of its own, it leaves Ctrl-C to this process.
            worker = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | LOOPBACK, start_new_session=True
            )
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            place.started.append(worker)
        yield place


def how_a_worker_ended(place: Place) -> str | None:
    """A sentence on the worker that has ended, among those that this process started, or None if all still run."""
    codes = {}
    for rank, worker in enumerate(place.started, start=1):
        # Its connections close a moment before it is gone.
        with suppress(subprocess.TimeoutExpired):
            codes[rank] = worker.wait(timeout=2 / place.count)
    if not codes:
        return None
    # One worker's death ends the others, with an exit code of their own.
    rank = min(codes, key=codes.__getitem__)
    if codes[rank] < 0:
        return f"Worker {rank} was killed by signal {-codes[rank]}, perhaps for want of memory."
    return f"Worker {rank} failed."
