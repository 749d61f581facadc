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
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.programs import HOST, on_loopback
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.serve.command import serve_variables, serve_words, usual_program

_SECONDS_TO_ANSWER = 600
_ATTEMPTS = 3
_NOT_ALLOWED = (401, 403)
_BUSY = (429, 502, 503, 504)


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
        message = f"No OpenAI-compatible server answers: {first_line(error)}."
        raise RequestError(Problem(url, message, "Start it, or check the URL.")) from error


def complete(server: Server, prompt: str, tokens: int) -> str:
    """Returns the server's greedy continuation of `prompt`, at most `tokens` tokens long."""
    with _explaining_failures(server):
        return str(_completion(server, prompt=prompt, max_tokens=tokens)["choices"][0]["text"])


def generate(server: Server, prompt: list[int], most_tokens: int) -> tuple[str, int, bool]:
    """Returns the server's greedy answer, the number of its tokens, and whether the model itself ended it."""
    # A tool call may be marked by special tokens, and a model's own penalty for repeating would hide loops.
    as_written = {"skip_special_tokens": False, "repetition_penalty": 1.0}
    with _explaining_failures(server):
        reply = _completion(server, prompt=prompt, max_tokens=most_tokens, **as_written)
        choice = reply["choices"][0]
        return str(choice["text"]), int(reply["usage"]["completion_tokens"]), choice["finish_reason"] != "length"


def prompt_logprobs(server: Server, prompt: list[int]) -> list[float] | None:
    """Returns the log-probability of each token of the prompt after its first, or None if the server gives none."""
    with _explaining_failures(server):
        try:
            reply = _completion(server, prompt=prompt, max_tokens=1, logprobs=1, echo=True)
        except httpx.HTTPStatusError as error:
            if _may_pass(error) or error.response.status_code in _NOT_ALLOWED:
                raise
            return None
    with suppress(ValueError, LookupError, TypeError):
        logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        return [float(logprobs[position]) for position in range(1, len(prompt))]
    return None


def _may_pass(error: BaseException) -> bool:
    """A request that has used up its time is not sent again."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _BUSY
    return isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError)


@retry(retry=retry_if_exception(_may_pass), stop=stop_after_attempt(_ATTEMPTS), wait=wait_exponential(), reraise=True)
def _completion(server: Server, **settings: Any) -> Any:
    body = {"model": server.model, "temperature": 0, **settings}
    response = httpx.post(f"{server.url}/completions", json=body, timeout=_SECONDS_TO_ANSWER, **_access(server.url))
    return response.raise_for_status().json()


@contextmanager
def _explaining_failures(server: Server) -> Iterator[None]:
    try:
        yield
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
    headers = {"Authorization": f"Bearer {api_key()}"} if api_key() else {}
    return {"headers": headers, "trust_env": f"//{HOST}:" not in url}
