"""The `hyperquant` command: one small module for each verb."""

import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from io import TextIOWrapper

from hyperquant.cli import json_output
from hyperquant.core import process
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, suggest
from hyperquant.core.memory import reuse_freed_memory

VERBS = (
    "plan",
    "verify",
    "inspect",
    "import",
    "evaluate",
    "bench",
    "compare",
    "push",
    "setup",
    "doctor",
    "prelude",
    "list",
    "schema",
    "example",
)
# With --json, these print one document however they end.
_ALWAYS_WITH_A_DOCUMENT = ("job", "plan", "verify", "inspect", "evaluate", "bench", "compare", "doctor", "listing")
_INTERRUPTED = 130
_INSTEAD_OF_A_VERB = {
    "serve": "Your engine serves the model: run the command that the job printed after `Serve:`.",
    **dict.fromkeys(
        ("quantize", "quantise", "run", "recipe", "gpu", "model"),
        "A job is its settings alone, each one word: hyperquant recipe=ptpc_fp8 gpu=mi300x model=ID",
    ),
}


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
    argv = _verb_first(list(argv))
    module, words = _module_for(argv)
    output: AbstractContextManager[None] = nullcontext()
    if _asks_for_json(module, words) and module in _ALWAYS_WITH_A_DOCUMENT and not _asks_for_help(words):
        output = json_output.only_json_on_stdout()
    with output:
        return _run(module, words)


def _run(module: str, words: list[str]) -> int:
    """Imports only the module that the words ask for, so that a quick verb starts quickly, and runs it."""
    try:
        if module == "job" and words[0].isalpha():
            fix = _INSTEAD_OF_A_VERB.get(words[0]) or suggest(words[0], [*VERBS, "help"])
            raise RequestError(Problem(words[0], "There is no such command.", fix))
        exit_code: int = import_module(f"hyperquant.cli.{module}").main(words)
        return exit_code
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _report(error, module)
    except KeyboardInterrupt:
        from hyperquant.core.console import write_plain

        write_plain("Interrupted.", stderr=True)
        json_output.offer(json_output.failure("interrupted", [Problem("hyperquant", "It was interrupted.")]))
        # If the interrupt passed through an exec(), as in a dataclass's import, Python would end itself with SIGINT
        # in place of our code. Any later exec() makes it forget.
        exec("")
        return _INTERRUPTED


def _treat_signals_as_ctrl_c() -> None:
    """A scheduler's SIGTERM cleans up as Ctrl-C does. So does a closed terminal, unless under nohup."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _report(error: Exception, module: str) -> int:
    from hyperquant.core.console import console
    from hyperquant.core.diagnosis import explain
    from hyperquant.core.result import FailedRun
    from hyperquant.report.terminal import show_problems

    if not isinstance(error, HyperquantError):
        error = RunError(explain(error, "hyperquant", "Check the input. PYTHONDEVMODE=1 shows the traceback."))
    show_problems(console(stderr=True), error.problems)

    document = json_output.failure("failed", error.problems)
    if isinstance(error, RequestError):
        document["status"] = "refused"
    elif isinstance(error, FailedRun) and error.result:
        document = error.result.model_dump(mode="json") | document
    if module == "plan":
        from hyperquant.report.plan import refusal_as_json

        document = refusal_as_json(list(error.problems)) | document
    json_output.offer(document)
    return error.exit_code


def _module_for(words: list[str]) -> tuple[str, list[str]]:
    """Returns the name of the module in this package that the words are for, and the words to give it."""
    first, others = "".join(words[:1]), words[1:]
    if first in ("list", "import"):
        return f"{first}ing", others  # Python has uses of its own for those two names.
    if first == "plan" and {"--cfg", "-c", "--info", "-i"} & {word.partition("=")[0] for word in others}:
        return "job", others
    if first in VERBS:
        return first, others
    if not words or words[0] in ("help", "--version") or _asks_for_help(words):
        return "usage", words
    return "job", words


def _verb_first(words: list[str]) -> list[str]:
    """Returns the words with their verb, if they have one, ahead of any --json and --config-dir before it."""
    place = 0
    while place < len(words):
        if words[place] in ("--config-dir", "-cd"):
            place += 2
        elif words[place] == "--json" or words[place].startswith(("--config-dir=", "-cd=")):
            place += 1
        else:
            break
    verb = words[place : place + 1]
    is_a_key = "".join(words[place + 1 : place + 2]).startswith("=")
    if not "".join(verb).isalpha() or is_a_key:
        return words
    return verb + words[:place] + words[place + 1 :]


def _asks_for_json(module: str, words: list[str]) -> bool:
    as_a_format = " --format json " in f" {' '.join(words)} ".lower().replace("=", " ")
    return "--json" in words or (module == "compare" and as_a_format)


def _asks_for_help(words: list[str]) -> bool:
    return "-h" in words or "--help" in words
