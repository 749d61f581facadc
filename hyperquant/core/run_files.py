"""The files of a run's folder, by name, and the reading of its result."""

import json
from pathlib import Path

from pydantic import ValidationError

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.core.result import Result

MODEL = "model"
RECIPE = "recipe.yaml"
RESULT = "result.json"
REPORT = "report.html"
SCORES = "scores.json"
LOG = "hyperquant.log"


def export_of(result: Result, folder: Path) -> Path:
    """Return the folder of the model of the run in `folder`. A checkpoint that was quantized elsewhere stays there."""
    return Path(str(result.model_path)) if result.checkpoint else folder / MODEL


def read_result(folder: Path) -> Result:
    """Return the result stored in a run's folder, or raise RequestError if it has none that can be read."""
    path = folder / RESULT
    fix = "Name a run's folder."
    try:
        # A server's check holds only for the command that made it.
        return Result.model_validate(json.loads(path.read_bytes())).model_copy(update={"server": None})
    except ValidationError as error:
        key = ".".join(str(part) for part in error.errors()[0]["loc"])
        if key == "format":
            fix = "Upgrade hyperquant."
        message = f"It is not a result that this version reads ({key})."
        raise RequestError(Problem(str(path), message, fix)) from error
    except FileNotFoundError as error:
        fix = "Name the folder that a job wrote: its output_dir, or one under ./outputs."
        if (folder.parent / RESULT).is_file():
            fix = f"Name the run's folder, {folder.parent}."
        raise RequestError(Problem(str(folder), f"It has no readable {RESULT}.", fix)) from error
    except (OSError, ValueError) as error:
        message = f"It has no readable {RESULT}: {first_line(error)}."
        raise RequestError(Problem(str(folder), message, fix)) from error
