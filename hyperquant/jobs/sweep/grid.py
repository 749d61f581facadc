"""Expands a sweep's words into one request for each combination."""

import math
import re
from dataclasses import dataclass
from itertools import product

from hyperquant.config import overrides
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RequestError

MAX_CELLS = 1000


@dataclass(frozen=True)
class Cell:
    name: str
    """Its folder's name, which is the same whenever the sweep is run."""
    values: dict[str, str]
    request: Request

    @property
    def words(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]


def expand(values: dict[str, str]) -> list[Cell]:
    """Raises RequestError, before anything is run, with the mistakes in all cells."""
    choices = {key: overrides.choices(key, value, MAX_CELLS + 1) for key, value in values.items()}
    named: list[str] = [key for key in ("recipe", "gpu") if key in choices]
    named += sorted(key for key, options in choices.items() if len(options) > 1 and key not in named)
    if math.prod(map(len, choices.values())) > MAX_CELLS:
        raise RequestError(Problem("sweep", f"It has over {MAX_CELLS} jobs.", "Split it."))

    cells, problems = {}, []
    for combination in product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        try:
            request = request_from([f"{key}={value}" for key, value in chosen.items()])
        except RequestError as error:
            problems += list(error.problems)
            continue
        name = "-".join(_name_part(key, chosen[key]) for key in named)
        cells[name] = Cell(name, chosen, request)
    if problems:
        raise RequestError(*dict.fromkeys(problems))
    return list(cells.values())


def _name_part(key: str, value: str) -> str:
    if key in ("recipe", "gpu") and re.fullmatch(r"\w+", value):
        return value.lower()
    if re.fullmatch(r"\w[\w.]{0,30}", value):
        return f"{key.rpartition('.')[2]}_{value}"
    # Two paths may end alike.
    tail = re.sub(r"[^\w.]+", "_", value.rstrip("/").rpartition("/")[2]).strip("._")[:40]
    return f"{tail}_{digest(value)[:6]}"
