"""Runs one job as a process of its own, so that its death, even by SIGKILL, is only its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hyperquant.core.console import inert, write_plain

_VISIBLE_GPU_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Child:
    """A `hyperquant` command to run: its arguments, and the name that is put before each of its messages."""

    name: str
    words: list[str]


def run_child(child: Child, gpus: list[str], locks: Path) -> int:
    """Runs the command, passes its messages on, and returns its exit code.

    With `gpus`, it waits for a free one and sees only that. The folder `locks` has a lock file for each.
    """
    with _one_of(gpus, locks) as gpu:
        environment = dict(os.environ)
        if gpu:
            for variable in _VISIBLE_GPU_VARIABLES:
                environment[variable] = gpu
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "hyperquant", *child.words],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            assert process.stderr is not None
            try:
                for line in process.stderr:
                    write_plain(inert(f"{child.name}: {line.rstrip()}"), stderr=True)
            except BaseException:
                process.terminate()
                raise
        return process.returncode


def visible_gpus() -> list[str]:
    """Returns the ids of the GPUs that jobs may use: those that the environment names, or else all that torch sees."""
    for variable in _VISIBLE_GPU_VARIABLES:
        if variable in os.environ:
            gpus = []
            for gpu in os.environ[variable].split(","):
                if gpu not in ("", "-1"):
                    gpus.append(gpu)
            return gpus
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
