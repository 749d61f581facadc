"""The first worker runs the job, and tells the others when to help it write an export."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from hyperquant.core import process

if __name__ == "__main__":
    process.is_ours = True

import hyperquant.quantize.quark_adapter  # noqa: F401 (first, since it imports torch with the garbage collector paused)

# isort: split
import torch
from rich.console import Console
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.memory import reuse_freed_memory
from hyperquant.core.progress import Progress
from hyperquant.formats import format_named
from hyperquant.formats.exporter import Exporter
from hyperquant.jobs.launch import LOOPBACK, Place, how_a_worker_ended
from hyperquant.planning.plan import Plan
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.workers import ALONE, WorkerLost, Workers

# The others wait while the first fetches the model or measures it. A worker's death is noticed at once all the same.
_LONGEST_WAIT = timedelta(days=7)
_LONGEST_WAIT_TO_MEET = timedelta(minutes=15)
_GO_ON = "The same command goes on from the last saved block, with any number of workers."


class _Task(NamedTuple):
    """A call of an exporter's `write`, for every worker to make."""

    plan: Plan
    scratch: Path
    on_gpus: bool
    arguments: tuple[Any, ...]


class Leader:
    """The first worker's hold on the others. With no `place` it has none, and does all the work itself."""

    def __init__(self, place: Place | None) -> None:
        self._place = place
        self.workers = ALONE
        self._others_are_waiting = False

    @contextmanager
    def joined(self) -> Iterator["Leader"]:
        """Meets the other workers, and lets them go afterwards if that has not been done."""
        if self._place is None:
            yield self
            return
        for worker in self._place.started:
            assert worker.stdout is not None
            if not worker.stdout.readline():
                raise RunError(Problem("workers", f"{how_a_worker_ended(self._place)} It had not yet started."))
        with _in_process_group(self._place) as self.workers:
            self._others_are_waiting = True
            try:
                yield self
            finally:
                self.dismiss()

    def dismiss(self) -> None:
        """Ends the other workers, which frees their GPUs."""
        if self._others_are_waiting and self._place and not self._place.is_local:
            self.workers.from_first(lambda: None)
        if self._place:
            for worker in self._place.started:
                worker.kill()
        self._others_are_waiting = False
        self.workers = ALONE

    def write(self, exporter: Exporter, *arguments: Any) -> None:
        """Has all workers call their exporters' `write` with these arguments."""
        if self.workers.count == 1 or self._place is None:
            exporter.write(*arguments)
            return
        context = exporter.context
        self._others_are_waiting = False
        device = context.devices.first
        task = _Task(exporter.plan, context.scratch, device.type == "cuda", arguments)
        try:
            self.workers.from_first(lambda: task)
            _require_ready(self.workers.from_all(_shared_gpu(device, self._place)))
            with self.workers.on(device) as context.workers, _share_of_the_cores(self._place):
                exporter.write(*arguments)
        except WorkerLost as error:
            cause = how_a_worker_ended(self._place) or "Another worker has ended."
            raise RunError(Problem("workers", cause, _GO_ON)) from error
        finally:
            context.workers = ALONE
        self._others_are_waiting = True


def follow(place: Place) -> None:
    """Does what the first worker asks, until it is dismissed. Raises RunError if another worker ends too soon."""
    quiet = Progress(Console(file=StringIO()))
    with _in_process_group(place) as workers, _share_of_the_cores(place), fast_cpu_linear():
        try:
            while True:
                task: _Task | None = workers.from_first(lambda: None)
                if task is None:
                    return
                _require_ready(workers.from_all(_obstacle(task, place)))
                export_format = format_named(task.plan.recipe.format.name)
                run_source = export_format.run_source
                with (
                    JobContext(task.plan, quiet, task.scratch, run_source, workers, place.local_rank) as context,
                    workers.on(context.devices.first) as context.workers,
                ):
                    export_format.exporter(context, task.plan).write(*task.arguments)
        except WorkerLost as error:
            raise RunError(Problem(f"worker {place.rank}", "Another worker has ended.", _GO_ON)) from error


def _obstacle(task: _Task, place: Place) -> Problem | None:
    """Why this worker cannot do the task on its machine, if it cannot."""
    # A merged model's own folder is made on the spot, so it would always be there.
    sources = [part.path(".") for part in task.plan.source.parts]
    for folder in (*sources, task.scratch):
        if not folder.is_dir():
            fix = "Put the model, or HF_HOME, and output_dir on a file system that all machines share."
            return Problem("workers", f"Worker {place.rank} does not see {folder}.", fix)
    gpus = torch.cuda.device_count()
    if gpus and not task.on_gpus and task.plan.recipe.device != "cpu":
        message = f"Worker {place.rank} has a GPU, but the first worker has none."
        return Problem("workers", message, "Give every worker a GPU, or use recipe.device=cpu.")
    if task.on_gpus and gpus <= place.local_rank:
        message = f"Worker {place.rank} needs a GPU of its own, but torch sees only {gpus} on its machine."
        return Problem("workers", message, "Use one worker for each GPU, and let each see all of its machine's.")
    return None


def _shared_gpu(device: torch.device, place: Place) -> Problem | None:
    """The others each take the GPU of their own number, and NCCL refuses two workers on one."""
    if device.type == "cuda" and device.index != place.local_rank:
        message = f"It is {device}, but {place.count} workers each take the GPU of their own number."
        return Problem("recipe.device", message, "Leave it out, and choose the GPUs with CUDA_VISIBLE_DEVICES.")
    return None


def _require_ready(obstacles: list[Problem | None]) -> None:
    for obstacle in obstacles:
        if obstacle:
            raise RequestError(obstacle)


@contextmanager
def _in_process_group(place: Place) -> Iterator[Workers]:
    """Waits until all workers have come to their common store, and then makes a group of them."""
    if distributed.is_initialized():
        message = "This process has a torch.distributed group of its own."
        raise RequestError(Problem("workers", message, "Run the hyperquant command, or leave workers out."))
    usual_hook = sys.excepthook
    with process.environment(LOOPBACK if place.is_local else {}):
        try:
            found = rendezvous(place.meeting_point, place.rank, place.count, timeout=_LONGEST_WAIT_TO_MEET)
            store = distributed.PrefixStore("hyperquant", next(found)[0])  # type: ignore[attr-defined]
            store.set(f"worker {place.rank}", "here")
            store.wait([f"worker {rank}" for rank in range(place.count)], _LONGEST_WAIT_TO_MEET)
        except RuntimeError as error:
            message = f"Not all {place.count} workers have started: {first_line(error)}."
            raise RunError(Problem("workers", message, "Look at what the others have printed.")) from error
        distributed.init_process_group("gloo", None, _LONGEST_WAIT, place.count, place.rank, store)
        try:
            yield Workers(place.rank, place.count)
        finally:
            distributed.destroy_process_group()
            sys.excepthook = usual_hook


@contextmanager
def _share_of_the_cores(place: Place) -> Iterator[None]:
    """Launchers set OMP_NUM_THREADS or bind each worker to its cores. Our own workers divide them, unless it is set."""
    usual = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ and place.is_local:
        torch.set_num_threads(max(1, usual // place.count))
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _end_with_the_first_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _main(rank: str, count: str, meeting_point: str) -> None:
    """The program of a worker that `started_here` has started."""
    reuse_freed_memory()
    threading.Thread(target=_end_with_the_first_worker, daemon=True).start()
    print("ready", flush=True)
    # Nobody reads that pipe any more, so what libraries print goes to the log.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        follow(Place(int(rank), int(count), int(rank), meeting_point, is_local=True))
    except RequestError as error:
        sys.exit(error.exit_code)  # The first worker has the same error, and shows it.
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _main(*sys.argv[1:])
