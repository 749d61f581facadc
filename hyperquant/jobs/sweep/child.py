"""Runs one job as a process of its own, so that its death, even by SIGKILL, is only its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hyperquant.core.console import inert, write_plain
from hyperquant.core.programs import signals_held
from hyperquant.planning.machine import CHOOSING_VARIABLES, visible_ids


@dataclass(frozen=True)
class Child:
    """A `hyperquant` command to run: its arguments, and the name that is put before each of its messages."""

    name: str
    words: list[str]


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


def visible_gpus() -> list[str]:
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
