"""The `hyperquant` command: one small module for each verb."""

import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from hyperquant.core import process
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, suggest
from hyperquant.core.memory import reuse_freed_memory

_VERBS = ("plan", "verify", "inspect", "evaluate", "bench", "compare", "push", "setup", "doctor", "prelude", "list")
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default this process's own, and returns the exit code."""
    process.is_ours = argv is None
    if argv is None:
        argv = sys.argv[1:]
        # A quick command spends its time on imports, which make many objects and little garbage.
        gc.set_threshold(50_000)
        reuse_freed_memory()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    _treat_signals_as_ctrl_c()
    try:
        return _dispatch(list(argv))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _report(error)
    except KeyboardInterrupt:
        from hyperquant.core.console import write_plain

        write_plain("Interrupted.", stderr=True)
        # If the interrupt passed through an exec(), as in a dataclass's import, Python would end itself with SIGINT
        # in place of our code. Any later exec() makes it forget.
        exec("")
        return _INTERRUPTED


def _treat_signals_as_ctrl_c() -> None:
    """A scheduler's SIGTERM cleans up as Ctrl-C does. So does a closed terminal, unless under nohup."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _report(error: Exception) -> int:
    from hyperquant.core.console import console
    from hyperquant.core.diagnosis import explain
    from hyperquant.report.terminal import show_problems

    if not isinstance(error, HyperquantError):
        error = RunError(explain(error, "hyperquant", "Check the input. PYTHONDEVMODE=1 shows the traceback."))
    show_problems(console(stderr=True), error.problems)
    return error.exit_code


def _dispatch(words: list[str]) -> int:
    """Imports only the module that the words ask for, so that a quick verb starts quickly, and runs it."""
    first = words[0] if words else "help"
    if first == "list":
        module = "listing"  # A module named `list` would hide the built-in here.
        words = words[1:]
    elif first in _VERBS:
        module = first
        words = words[1:]
    elif first in ("help", "--version") or "-h" in words or "--help" in words:
        module = "usage"
    elif "-m" in words or "--multirun" in words:
        module = "sweep"
    elif first.isalpha():
        raise RequestError(Problem(first, "There is no such command.", suggest(first, [*_VERBS, "help"])))
    else:
        module = "quantize"
    exit_code: int = import_module(f"hyperquant.cli.{module}").main(words)
    return exit_code
