"""Hands a sweep's jobs to one of Hydra's launchers. Each is a process, so that its death is only its own."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext

from hyperquant.config import overrides
from hyperquant.config.hydra_setup import our_hydra
from hyperquant.core.console import inert, write_plain
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.core.process import replaced
from hyperquant.core.programs import signals_held
from hyperquant.jobs.sweep.grid import as_words
from hyperquant.planning.machine import CHOOSING_VARIABLES, visible_ids


@dataclass(frozen=True)
class Child:
    """A `hyperquant` command to run: its arguments, and the name that is put before each of its messages."""

    name: str
    words: list[str]


class Launcher:
    """Runs commands in turn, in parallel or on Slurm, as the `hydra…` overrides say."""

    def __init__(self, settings: dict[str, str], folder: Path) -> None:
        """Checks the `hydra…` settings, and starts nothing. Locks and the launcher's own files go in `folder`."""
        self._words = as_words(settings)
        self._words.append(f"hydra.sweep.dir={overrides.quoted(str(folder))}")
        self._folder = folder
        self._gpus: list[str] = []
        with self._composed() as config:
            self._kind = config.hydra.launcher._target_
        if "joblib" in self._kind:
            self._gpus = _visible_gpus()
            if "hydra.launcher.n_jobs" not in settings:
                self._words.append(f"hydra.launcher.n_jobs={len(self._gpus) or 1}")

    def launch_alone(self, children: list[Child]) -> list[int | str]:
        """Like `launch`, for timings: on this machine the commands go in turn, and each sees every GPU."""
        # Slurm keeps its jobs apart itself.
        if "Slurm" in self._kind:
            return self.launch(children)
        return [run_child(child, [], self._folder) for child in children]

    def launch(self, children: list[Child]) -> list[int | str]:
        """Runs the commands, and returns for each its exit code, or why the launcher lost it."""
        if not children:
            return []
        with self._composed() as config:
            context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=Callbacks(config))
            task = partial(_run_numbered, children, self._gpus, self._folder)
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
            numbers = list(range(len(children)))
            if "submitit" not in self._kind:
                return _launch_together(launcher, numbers)
            # Given all jobs at once, this launcher stops waiting for the rest as soon as Slurm kills one.
            at_a_time = config.hydra.launcher.get("array_parallelism", len(children))
            with ThreadPoolExecutor(at_a_time) as pool:
                return list(pool.map(lambda number: _launch_together(launcher, [number])[0], numbers))

    @contextmanager
    def _composed(self) -> Iterator[Any]:
        """Gives Hydra's config for the sweep. Launchers set up logging of their own, which is undone afterwards."""
        with replaced(logging.root, handlers=list(logging.root.handlers), level=logging.root.level), our_hydra():
            try:
                config = compose("sweep", self._words, return_hydra_config=True)
            except HydraException as error:
                fix = "The launcher `parallel` needs the joblib extra; `slurm` and `submitit_local`, the slurm one."
                raise RequestError(Problem("hydra", f"{first_line(error)}.", fix)) from error
            yield config


def _run_numbered(children: list[Child], gpus: list[str], locks: Path, config: Any) -> int:
    """Hydra's task function, which runs the command whose number is in `config`. Launchers pickle it."""
    return run_child(children[config.job], gpus, locks)


def _launch_together(launcher: Any, numbers: list[int]) -> list[int | str]:
    """Hands the jobs with these numbers to Hydra's launcher in one call, and returns the outcome of each."""
    job_overrides = [[f"job={number}"] for number in numbers]
    try:
        return [job.return_value for job in launcher.launch(job_overrides, numbers[0])]
    except Exception as error:  # Each launcher has errors of its own.
        return [first_line(error)] * len(numbers)


def run_child(child: Child, gpus: list[str], locks: Path) -> int:
    """Runs the command, passes its messages on, and returns its exit code.

    With `gpus`, it waits for a free one and sees only that. The folder `locks` has a lock file for each.
    """
    with _one_of(gpus, locks) as gpu, ExitStack() as cleanup:
        only_that_gpu = dict.fromkeys(CHOOSING_VARIABLES, gpu) if gpu else {}
        with signals_held():
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hyperquant", *child.words],
                env=os.environ | only_that_gpu,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
            cleanup.enter_context(process)
            # This does nothing to a process that has ended.
            cleanup.callback(process.terminate)
        assert process.stderr is not None
        for line in process.stderr:
            write_plain(inert(f"{child.name}: {line.rstrip()}"), stderr=True)
        return process.wait()


def _visible_gpus() -> list[str]:
    """Returns the ids of the GPUs that jobs may use: those that the environment names, or else all that torch sees."""
    named = visible_ids(CHOOSING_VARIABLES)
    if named is not None:
        return named
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    count = subprocess.run(probe, capture_output=True, text=True, check=False).stdout.strip()
    if not count.isdecimal():
        return []
    return [str(index) for index in range(int(count))]


@contextmanager
def _one_of(gpus: list[str], locks: Path) -> Iterator[str | None]:
    """Waits until one of the GPUs is free, and holds it. With no GPUs, it gives None."""
    if not gpus:
        yield None
        return
    while True:
        for gpu in gpus:
            lock = FileLock(locks / f"gpu-{gpu.replace('/', '_')}.lock")
            with suppress(Timeout), lock.acquire(timeout=0):
                yield gpu
                return
        time.sleep(1)
