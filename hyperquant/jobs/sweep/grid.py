"""Expands a sweep's overrides into one job for each combination."""

import math
import re
from dataclasses import dataclass
from itertools import product

from hyperquant.config import overrides
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RequestError

MAX_JOBS = 1000
_ALWAYS_IN_NAME = ("recipe", "gpu")


@dataclass(frozen=True)
class SweepJob:
    """One combination of a sweep's values, and the request that it makes."""

    name: str
    """Its folder's name, which is the same whenever the sweep is run."""
    values: dict[str, str]
    request: Request


def as_words(values: dict[str, str]) -> list[str]:
    """Returns a `key=value` word for each of the overrides."""
    return [f"{key}={value}" for key, value in values.items()]


def expand(values: dict[str, str]) -> list[SweepJob]:
    """Takes overrides whose values may list several choices, and returns a job for each combination.

    Raises RequestError, before anything is run, with the mistakes of all jobs.
    """
    choices = {key: overrides.choices(key, value, MAX_JOBS + 1) for key, value in values.items()}
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        raise RequestError(Problem("sweep", f"It has over {MAX_JOBS} jobs.", "Split it."))

    # A job is named for its recipe, its GPU, and then whatever else varies.
    keys_in_name = [key for key in _ALWAYS_IN_NAME if key in choices]
    keys_in_name += [key for key in sorted(choices) if len(choices[key]) > 1 and key not in _ALWAYS_IN_NAME]
    jobs = {}
    problems: list[Problem] = []
    for combination in product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        try:
            request = request_from(as_words(chosen))
        except RequestError as error:
            problems += error.problems
            continue
        name = "-".join(_name_part(key, chosen[key]) for key in keys_in_name)
        jobs[name] = SweepJob(name, chosen, request)
    if problems:
        # Many jobs may have the same mistake.
        raise RequestError(*dict.fromkeys(problems))
    return list(jobs.values())


def _name_part(key: str, value: str) -> str:
    """Returns the part of a folder's name that stands for one override."""
    if key in _ALWAYS_IN_NAME and re.fullmatch(r"\w+", value):
        return value.lower()
    if re.fullmatch(r"\w[\w.]{0,30}", value):
        short_key = key.rpartition(".")[2]
        return f"{short_key}_{value}"
    file_name = value.rstrip("/").rpartition("/")[2]
    readable = re.sub(r"[^\w.]+", "_", file_name).strip("._")[:40]
    # Two paths may end alike.
    return f"{readable}_{digest(value)[:6]}"
