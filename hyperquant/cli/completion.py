"""hyperquant -sc install=SHELL, uninstall=SHELL and query=SHELL

The shells' scripts are Hydra's. The answers are ours, since Hydra would know neither the verbs nor a key's choices.
"""

import os
import re
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from hydra.plugins.completion_plugin import CompletionPlugin

from hyperquant.cli import VERBS
from hyperquant.cli.job import CFG_PARTS, FLAGS, INFO_TOPICS
from hyperquant.config import gpu_profiles, json_schema, overrides, recipes
from hyperquant.config.hydra_setup import our_hydra
from hyperquant.config.schema import Settings
from hyperquant.core.conf import names_in
from hyperquant.core.console import write_plain
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.process import replaced

_REQUEST = re.compile("(install|uninstall|query)=(bash|zsh|fish)")
# Hydra's script for bash expands each answer, so a file with a name such as $(command) must not be one.
_SAFE_ANSWER = re.compile(r"[\w.,/=+~@-]+")
_VERBS_WITH_KEYS = ("plan", "evaluate", "bench", "prelude")
_AFTER = {
    "--cfg": CFG_PARTS,
    "-c": CFG_PARTS,
    "--info": INFO_TOPICS,
    "-i": INFO_TOPICS,
    "list": ("recipes", "gpus", "models"),
    "setup": ("llamacpp",),
}


def main(words: list[str]) -> int:
    """Prints a shell's script, or the words that complete the line in COMP_LINE, and returns the exit code."""
    match = _REQUEST.fullmatch(" ".join(words).lower())
    if not match:
        fix = (
            'In bash or zsh, run eval "$(hyperquant -sc install=bash)". In fish, hyperquant -sc install=fish | source.'
        )
        raise RequestError(Problem("-sc", "It takes install= or uninstall=, with bash, zsh or fish.", fix))
    action, shell = match.groups()
    if action != "query":
        # The script completes the program in argv, which is a .py file under `python -m`.
        with our_hydra() as hydra, replaced(sys, argv=["hyperquant"]), redirect_stdout(StringIO()) as script:
            hydra.shell_completion("config", [match[0]])
        write_plain(script.getvalue(), end="")
        return 0

    line = os.environ.get("COMP_LINE", "")
    if shell == "fish":
        write_plain("\n".join(completions(line)))
        return 0
    cursor = os.environ.get("COMP_POINT", "")
    if cursor.isdecimal():
        line = line[: int(cursor)]
    write_plain(" ".join(completions(line)))
    return 0


def completions(line: str) -> list[str]:
    """Returns the words that the last one of a command line may become."""
    _, *words = re.split(r"\s+", line.lstrip())
    is_inside_quotes = line.count("'") % 2 or line.count('"') % 2
    if not words or is_inside_quotes:
        return []
    *before, word = words
    try:
        candidates = _candidates(before, word)
    except (OSError, RequestError):
        # A shell is no place for an error, such as that of a folder which cannot be read.
        return []
    return sorted({each for each in candidates if each.startswith(word) and _SAFE_ANSWER.fullmatch(each)})


def _candidates(before: list[str], word: str) -> list[str]:
    previous = "".join(before[-1:])
    verb = "".join(before[:1])
    if previous in _AFTER and not word.startswith("-"):
        return list(_AFTER[previous])
    # With no answer, the shell offers files.
    if previous in (overrides.CONFIG_DIR, "-cd") or before in (["evaluate"], ["bench"]):
        return []
    if verb in VERBS and (verb not in _VERBS_WITH_KEYS or word.startswith("-")):
        return []
    if word.startswith("-"):
        return list(FLAGS)

    prefix = word[: len(word) - len(word.lstrip("+~"))]
    key, equals, value = word.removeprefix(prefix).partition("=")
    if equals:
        # Only the last of a sweep's values is completed.
        earlier, comma, last = value.rpartition(",")
        values = _values(key, last, _config_dir(before))
        return [f"{prefix}{key}={earlier}{comma}{choice}" for choice in values]

    candidates = [prefix + name for name in _keys(key)]
    if prefix == "~":
        candidates = [each.removesuffix("=") for each in candidates]
    if not before:
        candidates += VERBS
    return candidates


def _config_dir(words: list[str]) -> Path | None:
    found = re.findall(rf"(?:^| )(?:{overrides.CONFIG_DIR}|-cd)[ =](\S+)", " ".join(words))
    if not found:
        return None
    return gpu_profiles.config_folder(overrides.unquote(os.path.expandvars(found[-1])))


def _schema_at(path: list[str]) -> dict[str, Any]:
    schema = json_schema.schema_of(Settings)
    for name in path:
        schema = schema.get("properties", {}).get(name, {})
    return schema


def _keys(typed: str) -> list[str]:
    """The keys of the section that `typed` has reached. A section ends in a dot, and any other key in =."""
    path = typed.split(".")[:-1]
    keys = [] if path else ["recipe=", "gpu="]
    for name, schema in _schema_at(path).get("properties", {}).items():
        ending = "." if "properties" in schema else "="
        keys.append(".".join([*path, name]) + ending)
    return keys


def _values(key: str, typed: str, config_dir: Path | None) -> list[str]:
    if key == "gpu":
        return gpu_profiles.names(config_dir)
    if key == "hydra/launcher":
        return names_in("hydra/launcher")
    if key == "recipe":
        names = [name for name in recipes.available(config_dir) if name.startswith(typed)]
        return names or _files(typed)
    if key in overrides.TEXT_KEYS:
        return _files(typed)
    return json_schema.choices(_schema_at(key.split(".")))


def _files(typed: str) -> list[str]:
    files = []
    # Hydra lists a folder's own files, and takes a bare name for no path at all.
    for path in CompletionPlugin.complete_files(os.path.join(".", typed)):  # noqa: PTH118 (Path drops a last slash)
        if Path(path).is_dir():
            path += "/"
        if not Path(typed).is_absolute():
            path = path.removeprefix("./")
        files.append(path)
    return files
