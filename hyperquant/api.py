"""The main job as a Python function."""

import os
import threading
from collections.abc import Sequence

from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.process import callers_state
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.jobs.start import run_job

# Hydra, Quark and the log all work on state that the whole process shares.
_ONE_AT_A_TIME = threading.RLock()


def run(
    recipe: str | os.PathLike[str],
    gpu: str,
    *,
    model: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Result:
    """Quantize, verify and measure a model, as the `hyperquant` command does.

    `overrides` are the command's other KEY=VALUE words, such as "tp=2" or "recipe.kv_cache=null".
    Raises RequestError where the command exits with 2, and RunError where it exits with 3.
    A missed accuracy gate is no error: the result's status is then "gate_missed".
    Calls from several threads take turns.
    """
    named = {"recipe": recipe, "gpu": gpu, "model": model, "output_dir": output_dir}
    words = [f"{key}={os.fspath(value)}" for key, value in named.items() if value is not None]
    with _ONE_AT_A_TIME, callers_state():
        return run_job(request_from([*words, *overrides]), Progress(console(stderr=True)))
