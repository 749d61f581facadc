"""Runs other programs and local servers, with their output in our log, and always ends them and their workers."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from hyperquant.core.errors import Problem, RunError, first_line, shorten

_SECONDS_TO_STOP = 30
_LONGEST_CAUSE = 400
# Python's exceptions, argument parsers' complaints, and llama.cpp's failures.
_ERROR = re.compile(r"\b(\w*(Error|Exception)|ERROR(:[\w-]+)?|error( [\w ]+)?|failed to quantize): ?\S.*")
HOST = "127.0.0.1"
_SECONDS_TO_START = 3600


@contextmanager
def running(
    words: Sequence[object], variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], str]]]:
    """Start the command `words`, and yield its process and a function that returns what it has printed.

    `variables` is its whole environment. On leaving, the process and its workers are ended, and its output is logged.
    """
    with tempfile.NamedTemporaryFile("ab") as log, ExitStack() as cleanup:
        reader = cleanup.enter_context(Path(log.name).open(errors="replace"))

        def printed() -> str:
            reader.seek(0)
            return reader.read()

        with signals_held():
            try:
                process = subprocess.Popen(
                    [str(word) for word in words],
                    env=variables,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(Problem(str(words[0]), f"It cannot be started: {first_line(error)}.")) from error
            cleanup.callback(lambda: print(*words, f"\n{printed()}"))
            cleanup.callback(_end, process)
        yield process, printed


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and its kin to the end of the block, which can then start a process and arrange for its end.

    The signals are caught and not masked, since a process would inherit the mask.
    """
    received: list[int] = []
    handlers = {}
    try:
        # Python runs handlers in the main thread alone, so no other is interrupted.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if callable(signal.getsignal(number)):
                    handlers[number] = signal.getsignal(number)
                    signal.signal(number, lambda held, _frame: received.append(held))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for held in received:
            signal.raise_signal(held)


def run_program(
    title: str,
    words: Sequence[object],
    fix: str = "",
    variables: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Run the command `words` to its end, and return what it printed.

    If it fails, this raises a RunError that calls the program `title` and advises `fix`.
    """
    with running(words, variables, cwd) as (process, printed):
        exit_code = process.wait()
        if exit_code != 0:
            raise RunError(Problem(title, f"It ended with code {exit_code}: {cause_in(printed())}", fix))
        return printed()


def cause_in(log: str) -> str:
    """Return the first error in a program's output, or else its last line.

    The first error is the program's own; those after it only say that something died.
    """
    first_error = _ERROR.search(log)
    if first_error:
        return shorten(first_error[0], _LONGEST_CAUSE)
    lines = log.strip().splitlines()
    if lines:
        return shorten(lines[-1], _LONGEST_CAUSE)
    return "it printed nothing"


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_SECONDS_TO_STOP)
    finally:
        # Also after a second Ctrl-C.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def on_loopback(
    title: str, words: Sequence[object], listen: Sequence[str], health: str, variables: Mapping[str, str]
) -> Iterator[str]:
    """Runs `words` and yields the server's URL, once the path `health` answers.

    `listen` holds the server's flags for its address, in which {host} and {port} are filled in.
    """
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://{HOST}:{port}"
    address = [word.format(host=HOST, port=port) for word in listen]
    with running([*words, *address], variables) as (process, printed):
        if not _becomes_healthy(process, url + health):
            fix = "Adjust it with engine_args=[…]."
            raise RunError(Problem(title, f"It did not start: {cause_in(printed())}", fix))
        yield url


def _becomes_healthy(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if httpx.get(url, trust_env=False).is_success:
                return True
        time.sleep(0.5)
    return False
