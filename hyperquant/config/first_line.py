"""The command in the first line of a run's recipe. It is a comment, and no request ever takes a setting from it."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from hyperquant.config import hub_recipe, overrides
from hyperquant.config.schema import Request

_BEAR_ON_THE_EXPORT = ("engine", "tp", "dp", "workers", "allow_emulated")


def command_of(recipe_text: str) -> str:
    """Returns the command that opens the text of a recipe."""
    return recipe_text.partition("\n")[0].removeprefix("# ")


def command_in(file: Path) -> dict[str, str]:
    """Returns the KEY=VALUE words in the first line of a recipe's file."""
    line = command_of(file.read_text(encoding="utf-8-sig", errors="replace"))
    with suppress(ValueError):
        return overrides.split(shlex.split(line))[0]
    return {}


def left_out_warnings(files: list[Path], request: Request) -> list[str]:
    """Returns a warning if the first run's recipe among these files was made with settings that the request lacks."""
    for file in files:
        command = command_in(file)
        # Other recipes open with an example, which names them otherwise.
        address = command.get("recipe", "")
        if not address.endswith("recipe.yaml") and not hub_recipe.is_on_the_hub(address):
            continue
        if command.get("engine") not in request.recipe.format.engines:
            command.pop("engine", None)  # The request asks for another format, which has engines of its own.
        words = []
        for key in _BEAR_ON_THE_EXPORT:
            value = command.get(key, "").lower()
            is_left_out = key not in request.overridden and value != str(getattr(request, key)).lower()
            if is_left_out and re.fullmatch(r"\w{1,20}", value):
                words.append(f"{key}={value}")
        if words:
            return [
                f"The recipe's run was made with {' '.join(words)}, which its keys do not hold, so this export may "
                "differ from that one. To repeat the run, add the same to the command."
            ]
        break
    return []
