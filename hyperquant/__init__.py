"""Turns a short YAML recipe into a quantized LLM. Only the names in `__all__` are public."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError

if TYPE_CHECKING:
    from hyperquant.api import run
    from hyperquant.core.result import Result

__all__ = ["HyperquantError", "Problem", "RequestError", "Result", "RunError", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that each command loads only what it needs.
    if name in ("run", "Result"):
        state = random.getstate()  # rich draws a number as it is imported.
        api = import_module("hyperquant.api")
        random.setstate(state)
        globals().update(run=api.run, Result=api.Result)
        return getattr(api, name)
    raise AttributeError(f"module 'hyperquant' has no attribute {name!r}")
