"""Drives one of the load generators in conf/generators.yaml, and reads its figures."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.measurements import Load, Throughput
from hyperquant.core.programs import cause_in, run_program
from hyperquant.serve.server import Server, api_key, which

_OFFLINE = {"HF_HUB_OFFLINE": "1"}


class Generator:
    """A load generator: an outside program that sends requests to a server and times the answers."""

    def __init__(self, request: Request) -> None:
        """Finds the generator that the request names, or else its engine's. Raises RequestError if it is missing."""
        self._request = request
        self._serve = catalog.engine(request.engine).serve
        self.name = request.bench.generator or self._serve.generator or "guidellm"
        self._facts = read_conf("generators")[self.name]
        self._program = self._find_program()

    def send(self, server: Server, tokenizer: Path, load: Load) -> Throughput:
        """Sends one load to the server and returns its throughput. Raises RunError if no request succeeds."""
        with TemporaryDirectory() as folder:
            result_file = Path(folder, "result.json")
            places = {"url": server.url.removesuffix("/v1"), "tokenizer": tokenizer, "result": result_file}
            values = {"model": server.model, **places, **load.model_dump()}
            words = [self._program, *(_filled(word, values) for word in self._facts["words"])]
            if self._request.trust_remote_code:
                words += self._facts.get("trust_remote_code", [])
            variables = os.environ | self._serve.private | _OFFLINE | {"OPENAI_API_KEY": api_key()}
            printed = run_program(self.name, words, variables=variables)
            try:
                figures = read_figures(self._facts, result_file.read_text(encoding="utf-8"), load.requests)
            except (OSError, ValueError, LookupError, TypeError) as error:
                message = f"Its result cannot be read ({first_line(error)}): {cause_in(printed)}"
                raise RunError(Problem(self.name, message, "Use the version that docs/serving.md names.")) from error
        if not figures.completed:
            raise RunError(Problem(server.url, f"Every request failed: {cause_in(printed)}"))
        return figures

    def _find_program(self) -> Path:
        program = self._facts["program"]
        is_the_engine = self._serve.command[:1] == (program,)
        if self._request.bench.generator_path:
            program = self._request.bench.generator_path
        elif is_the_engine and self._request.engine_path:
            program = self._request.engine_path

        found = which(program)
        if not found:
            fix = f"Install {self.name} in an environment of its own, and add bench.generator_path=ENV/bin/{self.name}."
            raise RequestError(Problem("bench", f"There is no load generator {program}.", fix))
        if "beside" in self._facts:
            return Path(found).resolve().with_name(self._facts["beside"])
        return Path(found)


def read_figures(facts: Mapping[str, Any], text: str, requests: int) -> Throughput:
    """Returns the throughput in `text`, the JSON that a generator wrote after sending `requests` requests.

    `facts` is the generator's entry in conf/generators.yaml, which says where each figure lies.
    """
    result = json.loads(text)
    root = _value_at(result, facts.get("root", ""))
    figures = {name: _value_at(root, path) for name, path in facts["figures"].items()}
    completed = figures["completed"]
    if "seconds" in facts:
        figures["requests_per_second"] = completed / _value_at(result, facts["seconds"]) if completed else 0
    return Throughput(**figures, failed=max(0, requests - completed))


def _value_at(data: Any, path: str) -> Any:
    """Follows a dotted path, such as "benchmarks.0.metrics", in which a number is an index into a list."""
    for key in filter(None, path.split(".")):
        data = data[int(key) if key.isdecimal() else key]
    return data


def _filled(word: Any, values: Mapping[str, Any]) -> str:
    """Fills in a word's placeholders. A mapping becomes one word of JSON."""
    if isinstance(word, dict):
        return json.dumps({key: _filled(value, values) for key, value in word.items()})
    return str(word).format(**values)
