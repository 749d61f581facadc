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

from hyperquant.core.console import inert

_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Child:
    name: str
    words: list[str]


def run_child(child: Child, gpus: list[str], locks: Path) -> int:
    """With `gpus`, it waits for a free one and sees only that."""
    with _one_of(gpus, locks) as gpu:
        variables = os.environ | (dict.fromkeys(_VISIBLE, gpu) if gpu else {})
        command = [sys.executable, "-P", "-m", "hyperquant", *child.words]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=variables, text=True, errors="replace", **pipes) as process:  # type: ignore[call-overload]
            try:
                for line in process.stderr:
                    print(inert(f"{child.name}: {line.rstrip()}"), file=sys.stderr, flush=True)
            except BaseException:
                process.terminate()
                raise
        return int(process.returncode)


def visible_gpus() -> list[str]:
    for name in _VISIBLE:
        if name in os.environ:
            return [gpu for gpu in os.environ[name].split(",") if gpu not in ("", "-1")]
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    count = subprocess.run(probe, capture_output=True, text=True, check=False).stdout.strip()
    return [str(index) for index in range(int(count) if count.isdecimal() else 0)]


@contextmanager
def _one_of(gpus: list[str], locks: Path) -> Iterator[str | None]:
    while gpus:
        for gpu in gpus:
            lock = FileLock(locks / f"gpu-{gpu.replace('/', '_')}.lock")
            with suppress(Timeout), lock.acquire(timeout=0):
                yield gpu
                return
        time.sleep(1)
    yield None
