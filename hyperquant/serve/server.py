"""Finds and starts an engine, and talks to its server."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.programs import HOST, on_loopback
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.serve.command import serve_variables, serve_words, usual_program

_SECONDS_TO_ANSWER = 600


@dataclass(frozen=True)
class Server:
    """A running server: its URL up to /v1, its model's name, and its longest context if it gives one."""

    url: str
    model: str
    context: int | None
    loaded_from: str
    """The folder or hub id that it was started with, or else its model's name."""


def api_key() -> str:
    """Returns the key for the user's servers. OPENAI_API_KEY is never sent, since it is usually meant for OpenAI."""
    return os.environ.get("HYPERQUANT_API_KEY", "")


def describe_server(url: str) -> Server:
    """Asks the OpenAI-compatible server at `url` what it serves. Raises RequestError if none answers."""
    base = re.sub(r"(/v1(/completions)?)?/?$", "", url, count=1) + "/v1"
    try:
        response = httpx.get(f"{base}/models", timeout=30, **_access(url))
        model = response.raise_for_status().json()["data"][0]
        return Server(base, model["id"], model.get("max_model_len"), str(model.get("root") or model["id"]))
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


def prompt_logprobs(server: Server, prompt: list[int]) -> list[float] | None:
    """Returns the log-probability of each token of the prompt after its first, or None if the server gives none."""
    body = {"model": server.model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True}
    with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
        response = httpx.post(f"{server.url}/completions", json=body, timeout=_SECONDS_TO_ANSWER, **_access(server.url))
        logprobs = response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]
        return [float(logprobs[position]) for position in range(1, len(prompt))]
    return None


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


def how_to_install(engine: catalog.Engine) -> str:
    """Returns a sentence that says how to get the engine."""
    if engine.has_setup:
        return f"Run `hyperquant setup {engine.name}`."
    return "Install it in an environment of its own."


@contextmanager
def serving(
    request: Request, model: Path, quantized: bool, more_words: Sequence[str] = (), source: Checkpoint | None = None
) -> Iterator[str]:
    """Starts the request's engine on `model`, yields its URL once it is healthy, and ends it afterwards.

    `more_words` are added to the engine's command, which is `serve_words`'s.
    Raises RunError if the server does not start.
    """
    engine = catalog.engine(request.engine)
    arguments = serve_words(request, str(model), quantized, source)[1:]
    words = [find_engine(request), *arguments, *more_words, *request.engine_args]
    # The user's variables win over those for the GPU, but not over those that keep the server private.
    variables = serve_variables(request) | dict(os.environ) | engine.serve.private
    with on_loopback(engine.title, words, engine.serve.listen, engine.serve.health, variables) as url:
        yield url


def _access(url: str) -> dict[str, Any]:
    """Returns httpx's options for reaching `url`. A proxy in the environment is not for our own servers."""
    headers = {}
    if api_key():
        headers["Authorization"] = f"Bearer {api_key()}"
    is_loopback = f"//{HOST}:" in url
    return {"headers": headers, "trust_env": not is_loopback}
