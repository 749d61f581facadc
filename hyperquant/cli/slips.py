"""Explains a refused command line that was typed with another program's habits, and gives the one that was meant."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from hyperquant.config import recipes
from hyperquant.config.clause_rules import read_plain
from hyperquant.config.schema import Recipe, Settings
from hyperquant.core.conf import names_in
from hyperquant.core.errors import Problem
from hyperquant.core.run_files import RECIPE, RESULT

_VERBS_FOR_A_JOB = ("quantize", "quantise", "run")
_FLAG = re.compile(r"--(?P<key>[\w.-]+)(?:=(?P<value>.*))?", re.DOTALL)
_DEVICE = re.compile(r"(?:cuda|rocm|gpu):?\d*|\d{1,2}|auto|all", re.I)
_EXAMPLE = ("recipe=ptpc_fp8", "gpu=mi300x", "model=ID")


def explained(words: Sequence[str], problems: Sequence[Problem]) -> list[Problem]:
    """Returns the problems of a refused command line, or better ones where its words show what was meant."""
    verb, settings = list(words[:1]), list(words[1:])
    if verb == ["serve"]:
        fix = "Run the command that the job printed after `Serve:`. It is also serve_command in result.json."
        return [Problem("serve", "hyperquant makes a model, and your engine serves it.", fix)]
    if verb and verb[0] in _VERBS_FOR_A_JOB and settings[:1] != ["="]:
        return [Problem(verb[0], "A job needs no command before its settings.", _try(_mended(settings) or _EXAMPLE))]
    if verb != ["plan"]:
        verb, settings = [], list(words)
        # Any other command has words of its own.
        if _is_a_command(settings):
            return list(problems)

    mended = _mended(settings)
    if mended != settings:
        message = "Each setting is one word, key=value: with no dashes, and in quotes if it has spaces."
        return [Problem("command line", message, _try([*verb, *mended]))]
    for word in settings:
        # A result is YAML too, and each of its keys would be reported as a mistake.
        if word.startswith("recipe=") and Path(word.removeprefix("recipe=")).name == RESULT:
            fix = f"Use {shlex.quote(word.removesuffix(RESULT) + RECIPE)}."
            return [Problem("recipe", f"{RESULT} is a run's result, and not its recipe.", fix)]
    return [_about_a_value(problem, settings) for problem in problems]


def _is_a_command(words: list[str]) -> bool:
    is_a_key_alone = "".join(words[1:2]).startswith("=")
    return bool(words) and words[0].isalpha() and not _key_for(words[0]) and not is_a_key_alone


def _try(words: Sequence[str]) -> str:
    return f"Try: hyperquant {shlex.join(words)}"


def _mended(words: list[str]) -> list[str]:
    mended: list[str] = []
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        flag = _FLAG.fullmatch(word)
        key, equals, value = word.partition("=")
        if flag and _is_a_key(flag["key"]):
            value = flag["value"] or "true"
            if flag["value"] is None and waiting and "=" not in waiting[0] and not waiting[0].startswith("-"):
                value = waiting.pop(0)
            mended.append(f"{_spelled(flag['key'])}={value}")
        elif word.startswith("-") and not flag and word != "-m":
            return words  # It may take the next word as its value.
        elif _is_a_key(word) and waiting and waiting[0].startswith("="):
            waiting[0] = word + waiting[0]
        elif equals and _is_a_key(key):
            if not value and waiting and _is_bare(waiting[0]):
                value = waiting.pop(0)
            while key == "quantize" and waiting and _is_bare(waiting[0]):
                value += f" {waiting.pop(0)}"
            # Further down, a key may be a pattern for layers, whose spelling matters.
            first, dot, rest = key.partition(".")
            mended.append(f"{first.lower().replace('-', '_')}{dot}{rest}={value}")
        elif _is_bare(word) and _key_for(word) and not _is_taken(word, mended, words):
            mended.append(f"{_key_for(word)}={word}")
        else:
            mended.append(word)
    return mended


def _is_bare(word: str) -> bool:
    return "=" not in word and not word.startswith(("-", "~"))


def _is_taken(word: str, before: list[str], words: list[str]) -> bool:
    """Whether the word is the value of a flag of ours, or the key that it would get has a value already."""
    follows_a_flag = bool(before) and before[-1].startswith("--")
    return follows_a_flag or any(other.startswith(f"{_key_for(word)}=") for other in (*before, *words))


def _is_a_key(word: str) -> bool:
    return _spelled(word).split(".")[0] in Settings.model_fields


def _spelled(key: str) -> str:
    key = key.lower().replace("-", "_")
    if key in Recipe.model_fields and key not in Settings.model_fields:
        return f"recipe.{key}"
    return key


def _key_for(value: str) -> str | None:
    """The key that a value on its own was surely meant for."""
    if value.lower() in names_in("gpu"):
        return "gpu"
    if value.lower() in recipes.available() or value.lower().endswith((".yaml", ".yml")):
        return "recipe"
    if "/" in value:
        return "model"
    return None


def _about_a_value(problem: Problem, words: list[str]) -> Problem:
    """A better problem for a recipe or a GPU that does not exist, if its name is that of something else."""
    value = ""
    for word in words:
        if word.startswith(f"{problem.where}="):
            value = word.partition("=")[2]
    if problem.where == "gpu" and _DEVICE.fullmatch(value):
        message = f"'{value}' is a device. gpu= names the kind of GPU that will serve the model."
        return Problem("gpu", message, "Use one from `hyperquant list`. Where the work is done now is recipe.device=.")
    if problem.where != "recipe" or not value or value.lower() in recipes.available():
        return problem
    if os.path.isfile(Path(value, RECIPE)):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return Problem("recipe", f"{value} is a run's folder.", f"Use recipe={shlex.quote(str(Path(value, RECIPE)))}.")
    if re.fullmatch(r"\w+", value) and "scheme" in (read_plain(value) or {}):
        fix = f"Use quantize={value}, or one of the recipes in `hyperquant list`."
        return Problem("recipe", f"{value} is a scheme, and no recipe has that name.", fix)
    return problem
