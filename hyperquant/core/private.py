"""Takes local paths and the user's own text out of what gets shared."""

import os
import re
from pathlib import Path

from hyperquant.core.result import Result

BUILT_IN_TEXTS = ("general", "self")
_PATH_TO_THE_LINES_END = re.compile(r"(?:(?<![\w/.:~<*-])|(?<=:adapter:))/[^\s/][^\n]*")
_FOLDERS_WITHOUT_SPACES = re.compile(r"(?:[^\s/\"'`<>()\[\],]+/)*")
_SYSTEM_FOLDERS = ("/bin/", "/dev/", "/etc/", "/lib/", "/proc/", "/sys/", "/usr/")


def without_folders(text: str) -> str:
    """Returns the text with each path of this machine cut to its last name.

    Only the disk can say where a path with spaces ends, and that /v1/completions is no path.
    """

    def cut(match: re.Match[str]) -> str:
        rest = match[0]
        start = 0
        for slash in re.finditer("/", rest[1:]):
            if not os.path.isdir(rest[: slash.end()]):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
                break
            start = slash.end() + 1
        if not start or rest.startswith(_SYSTEM_FOLDERS):
            return "/" + without_folders(rest[1:])
        return without_folders(_FOLDERS_WITHOUT_SPACES.sub("", rest[start:], count=1))

    return _PATH_TO_THE_LINES_END.sub(cut, text)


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
