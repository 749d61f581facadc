"""hyperquant prelude: the quantization step of AMD's Hyperloom, with its flags and conventions."""

import os
import re
import shutil
import sys
from argparse import Namespace
from itertools import pairwise

from hyperquant.cli.arguments import parser_for, with_config_dir
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.console import inert, write_plain
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, first_line, shorten
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.jobs.planner import judge
from hyperquant.jobs.start import run_job
from hyperquant.planning import matrix
from hyperquant.planning.verdict import refusals_for_any_model
from hyperquant.report.terminal import show_result, show_understood

SWITCH = "HYPERLOOM_QUANTIZE_ENABLED"
SKIPPED = "HYPERLOOM_QUANTIZATION_SKIPPED"
_MODEL_FLAGS = ("--model", "--model-path")
# Clients go on asking for the source's name.
_NAME_FLAGS = ("--served-model-name", "--alias")


class _Skip(Exception):
    """Go on with the source."""


def main(words: list[str]) -> int:
    """Quantizes as the words before `--` ask, then becomes the command after it. With no command, it returns 0."""
    separator = words.index("--") if "--" in words else len(words)
    own_words, command = words[:separator], words[separator + 1 :]
    environment = dict(os.environ)
    environment.pop(SKIPPED, None)
    try:
        arguments = _parse(own_words)
        if command and not shutil.which(command[0]):
            raise RunError(Problem(command[0], "There is no such program.", "Check the command after `--`."))
        model = _quantize(arguments, command)
    except _Skip as skip:
        model = arguments.model
        environment[SKIPPED] = str(skip)
        write_plain(f"QUANTIZATION_SKIPPED: {inert(skip)}")
    except HyperquantError as error:
        # To a pipeline, every failure is the same: the command must not run on the wrong model.
        raise RunError(*error.problems) from error
    if not command:
        write_plain(model)
        return 0
    sys.stdout.flush()
    try:
        # Replacing this process frees its GPU memory, and hands signals and the exit code to the command.
        os.execvpe(command[0], with_model(command, arguments.model, model), environment | {"MODEL_PATH": model})
    except OSError as error:
        raise RunError(Problem(command[0], f"It cannot be started: {first_line(error)}.")) from error


def with_model(command: list[str], source: str, model: str) -> list[str]:
    """Returns the command with `model` as the value of its flags for a model, and wherever else it names `source`."""
    rewritten = command[:1]
    last_flag = ""
    for before, word in pairwise(command):
        flag, equals, value = word.partition("=")
        if word.startswith("-"):
            last_flag = flag
        names_it = last_flag not in _NAME_FLAGS
        if before in _MODEL_FLAGS or (names_it and _is_the_source(word, source)):
            word = model
        elif equals and (flag in _MODEL_FLAGS or (names_it and _is_the_source(value, source))):
            word = f"{flag}={model}"
        if equals:
            last_flag = ""
        rewritten.append(word)
    return rewritten


def _is_the_source(word: str, source: str) -> bool:
    return bool(word) and (word == source or (absolute(source).exists() and absolute(word) == absolute(source)))


def _require_hand_over(command: list[str], source: str) -> None:
    """Raises RequestError if the command names the source inside a longer word, as one for a shell does."""
    spellings = "|".join(map(re.escape, {source, str(absolute(source))}))
    for word in with_model(command, source, "")[1:]:
        rest = re.sub(rf"({'|'.join(_NAME_FLAGS)})[= ]\S+", "", word)
        is_inside = re.search(rf"""(^|[\s='"])(\./)?({spellings})/?($|[\s;,'"])""", rest)
        if is_inside and not _is_the_source(word, source):
            message = f"{shorten(word)} names the source, and cannot be rewritten to serve the export."
            raise RequestError(Problem("prelude", message, "Have a shell put $MODEL_PATH there."))


def _parse(words: list[str]) -> Namespace:
    parser = parser_for("prelude", f"Quantize if {SWITCH} is on, then run the command after `--`.", with_json=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantize", metavar="TEXT", help="a request in words; it wins over --quantize-scheme")
    parser.add_argument("--quantize-scheme", metavar="SCHEME", help="a scheme's name, or none")
    parser.add_argument("--gpu-type", default=os.environ.get("GPU_TYPE"), help="by default, GPU_TYPE")
    parser.add_overrides("as for the main job")
    parser.add_config_dir()
    return parser.parse_intermixed_args(words)


def _quantize(arguments: Namespace, command: list[str]) -> str:
    """Returns the model to go on with: the export, or the source if nothing was asked for."""
    text = _flag_value(arguments.quantize)
    scheme = _flag_value(arguments.quantize_scheme)
    if not text and not scheme:
        return str(arguments.model)
    if os.environ.get(SWITCH, "").strip().lower() not in ("1", "true", "yes", "on"):
        raise _Skip(f"{SWITCH} is not set to 1, true, yes or on.")

    progress = Progress()
    request = _request(arguments, text, scheme, progress)
    if not text and (refusals := _scheme_refusals(request)):
        raise _Skip(" ".join(problem.message for problem in refusals))

    _require_hand_over(command, arguments.model)
    show_understood(progress.console, request)
    result = run_job(request, progress)
    if result.status == "skipped":
        raise _Skip(result.skip_reason)
    show_result(progress.console, result)
    if result.exit_code or result.model_path is None:
        raise RunError(Problem("prelude", str(result.error)))
    write_plain(f"Quantization prelude: model -> {result.model_path}")
    return result.model_path


def _flag_value(value: str | None) -> str:
    """A flag that is missing, blank or "none" asks for nothing, and gives an empty string."""
    stripped = (value or "").strip()
    if stripped.lower() == "none":
        return ""
    return stripped


def _request(arguments: Namespace, text: str, scheme: str, progress: Progress) -> Request:
    """Turns the pipeline's flags into the main job's request."""
    gpu = (arguments.gpu_type or "").strip()
    if not gpu:
        raise RequestError(Problem("--gpu-type", "No GPU is named.", "Add --gpu-type, or set GPU_TYPE."))
    if text and scheme:
        progress.warn("--quantize wins, so --quantize-scheme is not used.")

    asked_for = f"quantize={text}" if text else f"recipe.scheme={scheme}"
    words = [asked_for, f"model={arguments.model}", "engine=vllm", f"gpu={gpu}"]
    if not any(word.startswith("tp=") for word in arguments.overrides):
        # The command chooses how many GPUs serve the model, so its fit cannot be judged here.
        words.append("gpu.memory_gb=null")
    return request_from(with_config_dir([*words, *arguments.overrides], arguments.config_dir), needs_recipe=False)


def _scheme_refusals(request: Request) -> list[Problem]:
    """Returns why the scheme does not suit the GPU, in dense layers or in this model's experts."""
    refusals = refusals_for_any_model(request)
    if refusals:
        return refusals
    plan = judge(request).plan
    if not plan:
        return []
    return matrix.judge(request, plan.loader, plan.selection.used_schemes)[0]
