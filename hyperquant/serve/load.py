"""Drives one of the load generators in conf/generators.yaml, and reads its figures."""

import json
import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.programs import cause_in, run_program
from hyperquant.core.result import Load, Throughput
from hyperquant.serve.server import Server, which

_OFFLINE = {"HF_HUB_OFFLINE": "1"}


class Generator:
    def __init__(self, request: Request) -> None:
        """An engine's own generator is looked for where the engine is."""
        self._request, self._serve = request, catalog.engine(request.engine).serve
        self.name = request.bench.generator or self._serve.generator or "guidellm"
        self._facts = facts = read_conf("generators")[self.name]
        is_the_engine = (facts["program"],) == self._serve.command[:1]
        named = request.bench.generator_path or (request.engine_path if is_the_engine else None)
        if not (found := which(named or facts["program"])):
            fix = f"Install {self.name} in an environment of its own, and add bench.generator_path=ENV/bin/{self.name}."
            raise RequestError(Problem("bench", f"There is no load generator {named or facts['program']}.", fix))
        self._program = Path(found).resolve().with_name(facts["beside"]) if "beside" in facts else Path(found)

    def send(self, server: Server, tokenizer: Path, load: Load) -> Throughput:
        with TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            values = {"url": server.url.removesuffix("/v1"), "model": server.model, "tokenizer": tokenizer}
            values |= load.model_dump() | {"result": result}
            words = [self._program, *(_filled(word, values) for word in self._facts["words"])]
            words += self._facts.get("trust_remote_code", []) * self._request.trust_remote_code
            printed = run_program(self.name, words, variables=os.environ | self._serve.private | _OFFLINE)
            try:
                figures = read_figures(self._facts, result.read_text(encoding="utf-8"), load.requests)
            except (OSError, ValueError, LookupError, TypeError) as error:
                message = f"Its result cannot be read ({first_line(error)}): {cause_in(printed)}"
                raise RunError(Problem(self.name, message, "Use the version that docs/serving.md names.")) from error
        if not figures.completed:
            raise RunError(Problem(server.url, f"Every request failed: {cause_in(printed)}"))
        return figures


def read_figures(facts: Mapping[str, Any], text: str, requests: int) -> Throughput:
    def at(data: Any, path: str) -> Any:
        return reduce(lambda part, key: part[int(key) if key.isdecimal() else key], filter(None, path.split(".")), data)

    result = json.loads(text)
    root = at(result, facts.get("root", ""))
    figures = {name: at(root, path) for name, path in facts["figures"].items()}
    if "seconds" in facts:
        figures["requests_per_second"] = figures["completed"] and figures["completed"] / at(result, facts["seconds"])
    return Throughput(**figures, failed=max(0, requests - figures["completed"]))


def _filled(word: Any, values: Mapping[str, Any]) -> str:
    if isinstance(word, dict):
        return json.dumps({key: _filled(value, values) for key, value in word.items()})
    return str(word).format(**values)
