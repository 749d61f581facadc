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


def read_result(folder: Path) -> Result:
    try:
        return Result.model_validate(json.loads((folder / RESULT).read_bytes()))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        fix = "Upgrade hyperquant." if key == "format" else "Name a run's folder."
        raise RequestError(
            Problem(str(folder / RESULT), f"It is not a result that this version reads ({key}).", fix)
        ) from error
    except (OSError, ValueError) as error:
        raise RequestError(
            Problem(str(folder), f"It has no readable {RESULT}: {first_line(error)}.", "Name a run's folder.")
        ) from error
