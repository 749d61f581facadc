"""Starts a server that only this machine can reach, waits for it, and always ends it."""

import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import httpx

from hyperquant.core.errors import Problem, RunError
from hyperquant.core.programs import cause_in, running

HOST = "127.0.0.1"
_SECONDS_TO_START = 3600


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
