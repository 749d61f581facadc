"""Turns a short YAML recipe into a quantized LLM. Only the names in `__all__` are public."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError

if TYPE_CHECKING:
    from hyperquant.api import Verdict, plan, run, verify
    from hyperquant.core.result import Result
    from hyperquant.formats.findings import CheckReport

__all__ = [
    "CheckReport",
    "HyperquantError",
    "Problem",
    "RequestError",
    "Result",
    "RunError",
    "Verdict",
    "plan",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that each command loads only what it needs.
    if name in __all__:
        state = random.getstate()  # rich draws a number as it is imported.
        api = import_module("hyperquant.api")
        random.setstate(state)
        globals()[name] = getattr(api, name)
        return globals()[name]
    raise AttributeError(f"module 'hyperquant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
