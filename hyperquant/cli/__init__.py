"""The `hyperquant` command: finds the verb among its words, runs it, and reports how it ended."""

import gc
import signal
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from pkgutil import resolve_name

from hyperquant.cli import json_output
from hyperquant.core import process
from hyperquant.core.console import console, write_plain
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, suggest
from hyperquant.core.memory import reuse_freed_memory

# Each verb's function in this package. Only that one's module is imported, so that a quick verb starts quickly.
VERBS = {
    "plan": "plan:main",
    "verify": "verify:main",
    "inspect": "inspect:main",
    "import": "importing:main",
    "evaluate": "finished_run:evaluate",
    "bench": "finished_run:bench",
    "compare": "compare:main",
    "push": "push:main",
    "setup": "setup:main",
    "doctor": "doctor:main",
    "prelude": "prelude:main",
    "list": "listing:main",
    "schema": "schema:main",
    "example": "example:main",
}
# With --json, these print one document however they end.
_ALWAYS_WITH_A_DOCUMENT = ("job", "plan", "verify", "inspect", "evaluate", "bench", "compare", "doctor", "list")
_HELP = {"-h", "--help"}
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
    # A scheduler's SIGTERM cleans up as Ctrl-C does. So does a closed terminal, unless under nohup.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)

    verb, words = _verb_and_words(_verb_first(list(argv)))
    as_a_format = " --format json " in f" {' '.join(words)} ".lower().replace("=", " ")
    asks_for_json = "--json" in words or (verb == "compare" and as_a_format)
    if asks_for_json and verb in _ALWAYS_WITH_A_DOCUMENT and _HELP.isdisjoint(words):
        with json_output.only_json_on_stdout():
            return _run(verb, words)
    return _run(verb, words)


def _run(verb: str, words: list[str]) -> int:
    try:
        if verb == "job" and words[0].isalpha():
            fix = _INSTEAD_OF_A_VERB.get(words[0]) or suggest(words[0], [*VERBS, "help"])
            raise RequestError(Problem(words[0], "There is no such command.", fix))
        function = VERBS.get(verb, f"{verb}:main")
        exit_code: int = resolve_name(f"hyperquant.cli.{function}")(words)
        return exit_code
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _report(error, verb)
    except KeyboardInterrupt:
        write_plain("Interrupted.", stderr=True)
        json_output.offer(json_output.failure("interrupted", [Problem("hyperquant", "It was interrupted.")]))
        # If the interrupt passed through an exec(), as in a dataclass's import, Python would end itself with SIGINT
        # in place of our code. Any later exec() makes it forget.
        exec("")
        return _INTERRUPTED


def _report(error: Exception, verb: str) -> int:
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
    if verb == "plan":
        from hyperquant.report.plan import refusal_as_json

        document = refusal_as_json(list(error.problems)) | document
    json_output.offer(document)
    return error.exit_code


def _verb_and_words(words: list[str]) -> tuple[str, list[str]]:
    """Returns the verb and the words to give it. Words that have none are for "job" or for "usage"."""
    first, others = "".join(words[:1]), words[1:]
    if first == "plan" and {"--cfg", "-c", "--info", "-i"} & {word.partition("=")[0] for word in others}:
        return "job", others
    if first in VERBS:
        return first, others
    if not words or first in ("help", "--version") or _HELP.intersection(words):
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
