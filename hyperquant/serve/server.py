"""Starts an engine on loopback, waits for it, and always ends it."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.programs import cause_in, running
from hyperquant.formats.gguf.llamacpp import locate
from hyperquant.serve.command import serve_variables, serve_words

_HOST = "127.0.0.1"
_SECONDS_TO_START = 3600
_SECONDS_TO_ANSWER = 600


@dataclass(frozen=True)
class Server:
    """A running server: its URL up to /v1, its model's name, and its longest context if it gives one."""

    url: str
    model: str
    context: int | None


def describe_server(url: str) -> Server:
    """Asks the OpenAI-compatible server at `url` what it serves. Raises RequestError if none answers."""
    base = re.sub(r"(/v1(/completions)?)?/?$", "", url, count=1) + "/v1"
    try:
        response = httpx.get(f"{base}/models", timeout=30, **_access(url))
        model = response.raise_for_status().json()["data"][0]
        return Server(base, model["id"], model.get("max_model_len"))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        problem = Problem(
            url, f"No OpenAI-compatible server answers: {first_line(error)}.", "Start it, or check the URL."
        )
        raise RequestError(problem) from error


def complete(server: Server, prompt: str, tokens: int) -> str:
    """Returns the server's greedy continuation of `prompt`, at most `tokens` tokens long."""
    body = {"model": server.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    try:
        response = httpx.post(f"{server.url}/completions", json=body, timeout=_SECONDS_TO_ANSWER, **_access(server.url))
        return str(response.raise_for_status().json()["choices"][0]["text"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise RunError(Problem(server.url, f"It does not answer: {first_line(error)}.", "See its log.")) from error


def which(program: str) -> str | None:
    """Returns where a program is, given its name or its path, or None if there is no such program."""
    return shutil.which(os.path.expanduser(program))  # noqa: PTH111


def find_engine(request: Request) -> str:
    """Returns the path of the program that starts the request's engine. Raises RequestError if it is missing."""
    engine = catalog.engine(request.engine)
    name = engine.serve.command[0]
    found = which(request.engine_path) if request.engine_path else usual_program(engine, request.llamacpp_dir)
    if found:
        return str(found)
    message = f"There is no program {request.engine_path or name}."
    fix = f"{how_to_install(engine)} Name a program that is not on PATH with engine_path=ENV/bin/{name}."
    raise RequestError(Problem(engine.title, message, fix))


def usual_program(engine: catalog.Engine, llamacpp_dir: str | None = None) -> Path | str | None:
    """Returns where the engine's program is when no path is given for it, or None if it is not installed."""
    name = engine.serve.command[0]
    if "gguf" in engine.formats:
        return locate(name, llamacpp_dir)
    return which(name)


def how_to_install(engine: catalog.Engine) -> str:
    """Returns a sentence that says how to get the engine."""
    if "gguf" in engine.formats:
        return "Run `hyperquant setup llamacpp`."
    return "Install it in an environment of its own."


@contextmanager
def serving(request: Request, model: Path, quantized: bool, more_words: Sequence[str] = ()) -> Iterator[str]:
    """Starts the request's engine on `model`, yields its URL once it is healthy, and ends it afterwards.

    `more_words` are added to the engine's command. Raises RunError if the server does not start.
    """
    engine = catalog.engine(request.engine)
    port = _free_port()
    url = f"http://{_HOST}:{port}"

    program = find_engine(request)
    arguments = serve_words(request, str(model), quantized)[1:]
    words = [program, *arguments, *more_words, *request.engine_args]
    for word in engine.serve.listen:
        words.append(word.format(host=_HOST, port=port))
    # The user's variables win over those for the GPU, but not over those that keep the server private.
    variables = serve_variables(request) | dict(os.environ) | engine.serve.private

    with running(words, variables) as (process, printed):
        if not _becomes_healthy(process, url + engine.serve.health):
            fix = "Adjust it with engine_args=[…]."
            raise RunError(Problem(engine.title, f"It did not start: {cause_in(printed())}", fix))
        yield url


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _access(url: str) -> dict[str, Any]:
    """Returns httpx's options for reaching `url`. A proxy in the environment is not for our own servers."""
    headers = {}
    key = os.environ.get("OPENAI_API_KEY")
    if key:
        headers["Authorization"] = f"Bearer {key}"
    is_loopback = f"//{_HOST}:" in url
    return {"headers": headers, "trust_env": not is_loopback}


def _becomes_healthy(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if httpx.get(url, trust_env=False).is_success:
                return True
        time.sleep(0.5)
    return False
