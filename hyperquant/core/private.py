"""Takes local paths and the user's own text out of what gets shared."""

import os
import re
from pathlib import Path
from typing import Any

from hyperquant.core.result import Result

GENERAL = "general"
SELF = "self"
BUILT_IN_TEXTS = (GENERAL, SELF)

_START_OF_A_PATH = re.compile(r"(?:(?<![\w/.:~<*+-])|(?<=:adapter:))(?:file://)?(~?)(?=/[^\s/])")
_FOLDERS_WITHOUT_SPACES = re.compile(r"(?:[^\s/\"'`<>()\[\],]+/)*")
_SYSTEM_FOLDERS = ("/bin/", "/etc/", "/proc/", "/sys/", "/usr/bin/", "/usr/local/bin/", "/dev/null")
_LONGEST_PATH = 4096
_KEYS_LEFT_WHOLE = {
    # By these a program finds a run's own output, or runs a job.
    *("model_path", "run_folder", "shares_export_with", "folder", "report"),
    *("serve_command", "command", "advice", "recipe"),
    # These quote a text on request.
    *("first_sample", "context", "token"),
}


def without_folders(text: str) -> str:
    """Returns the text with each path of this machine cut to its last name."""
    kept = []
    done = 0
    for start in _START_OF_A_PATH.finditer(text):
        if start.start() < done:
            continue
        folders = _folders_of(text[start.end() : start.end() + _LONGEST_PATH], start[1])
        if folders:
            kept.append(text[done : start.start()])
            done = start.end() + len(folders)
    return "".join([*kept, text[done:]])


def _folders_of(text: str, home: str) -> str:
    """The folders of the path that the text starts with, or nothing if it is no private path of this machine.

    Only the disk can say where a path with spaces ends, and that /v1/completions is no path.
    """
    if text.startswith("/." if home else _SYSTEM_FOLDERS):
        return ""
    end = 0
    for slash in re.finditer("(?<=.)/", text):
        # Path.is_dir would raise on an overlong name.
        if not os.path.isdir(os.path.expanduser(home + text[: slash.start()])):  # noqa: PTH111, PTH112
            break
        end = slash.end()
    more = _FOLDERS_WITHOUT_SPACES.match(text, end)
    return text[: more.end()] if end and more else ""


def all_without_folders(data: Any) -> Any:
    """Returns a JSON document with the paths in its texts cut, but for those by which a program finds a run."""
    if isinstance(data, dict):
        return {key: value if key in _KEYS_LEFT_WHOLE else all_without_folders(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(all_without_folders, data))
    return without_folders(data) if isinstance(data, str) else data


def last_name(name: str | None) -> str | None:
    """Returns the last name of an absolute path, and any other name, such as a hub id, as it is."""
    if name and Path(name).is_absolute():
        return Path(name).name
    return name


def for_sharing(result: Result, quote_text: bool = False) -> Result:
    """Returns the result with no path but those that lead a program to the model, and no word of the user's own text.

    With `quote_text`, the text stays.
    """
    names = {"calibration": result.calibration.dataset, "evaluation": result.fidelity.text}
    private = {purpose for purpose, name in names.items() if name not in BUILT_IN_TEXTS and not quote_text}
    texts = [
        text.model_copy(update={"first_sample": None}) if text.purpose in private else text for text in result.texts
    ]
    places = result.fidelity.disagreements
    if "evaluation" in private:
        unquoted = dict.fromkeys(("context", "source", "export"))
        places = tuple(place.model_copy(update=unquoted) for place in places if place.sample)
    losses = result.losses
    if losses and losses.unavailable:
        losses = losses.model_copy(update={"unavailable": without_folders(losses.unavailable)})

    changes = {
        "model": last_name(result.model),
        "model_key": result.which_model,
        "base_model": last_name(result.base_model),
        "calibration": result.calibration.model_copy(update={"dataset": last_name(names["calibration"])}),
        "fidelity": result.fidelity.model_copy(
            update={"text": last_name(names["evaluation"]), "disagreements": places}
        ),
        "texts": tuple(texts),
        "losses": losses,
        "warnings": tuple(dict.fromkeys(map(without_folders, result.warnings))),
        "error": result.error and without_folders(result.error),
        "skip_reason": result.skip_reason and without_folders(result.skip_reason),
    }
    return result.model_copy(update=changes)
