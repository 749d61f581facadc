"""The tokenizer and the `self` text of a source that is a GGUF file, from llama-server."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.programs import on_loopback
from hyperquant.formats.gguf.llamacpp import LlamaCpp


class ServedModel:
    """Has as much of a transformers tokenizer as hyperquant uses."""

    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        properties = client.get("/props").raise_for_status().json()
        self.chat_template = properties["chat_template"]
        self._named_tokens = {"bos_token": properties["bos_token"], "eos_token": properties["eos_token"]}
        self.vocab_size = client.get("/v1/models").raise_for_status().json()["data"][0]["meta"]["n_vocab"]
        self.bos_token_id = next(iter(self.encode(properties["bos_token"], add_special_tokens=False)), None)
        self.all_special_ids = self.encode(properties["bos_token"] + properties["eos_token"], add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True, max_length: int | None = None, **_: Any) -> list[int]:
        return list(self._post("/tokenize", content=text, add_special=add_special_tokens)["tokens"][:max_length])

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        kept = [token for token in ids if not (skip_special_tokens and token in self.all_special_ids)]
        return str(self._post("/detokenize", tokens=kept)["content"])

    def apply_chat_template(self, chat: Any, tools: Any = None, **variables: Any) -> str:
        # The server would print today's date.
        if "strftime_now" in self.chat_template or "date_string" in self.chat_template:
            return self._written_here(chat, tools, variables)
        body = {"messages": chat}
        if tools:
            body["tools"] = tools
        return str(self._post("/apply-template", **body)["prompt"])

    def sample(self, openings: list[list[int]], length: int, seed: int, step: Callable[[], None]) -> list[list[int]]:
        unbent = {"temperature": 1, "samplers": ["temperature"], "ignore_eos": True, "cache_prompt": False}
        samples = []
        for number, opening in enumerate(openings):
            wanted = {"n_predict": length - len(opening), "seed": (seed + number) % 2**31, "return_tokens": True}
            samples.append(opening + self._post("/completion", prompt=opening, **wanted, **unbent)["tokens"])
            step()
        return samples

    def _written_here(self, chat: Any, tools: Any, variables: dict[str, Any]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {"chat_template": self.chat_template, **self._named_tokens, **variables}
        return str(render_jinja_template([chat], tools, **variables)[0][0])

    def _post(self, path: str, **body: Any) -> Any:
        return self._client.post(path, json=body).raise_for_status().json()


@contextmanager
def served_model(request: Request, file: Path, context: int, generates: bool) -> Iterator[ServedModel]:
    """Starts llama-server on the file. Unless it `generates` text, it leaves the weights mapped and the GPU free."""
    engine = catalog.engine("llamacpp")
    program: object = LlamaCpp(request).find(engine.serve.command[0])
    if request.engine_path:
        program = Path(request.engine_path).expanduser()
    words = [program, "--model", file, "--ctx-size", context + 1, "--parallel", 1, "--no-warmup"]
    if not generates or request.recipe.device == "cpu":
        words += ["--gpu-layers", 0]
    with (
        on_loopback(engine.title, words, engine.serve.listen, engine.serve.health, os.environ) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        yield ServedModel(client)
