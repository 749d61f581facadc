"""Finds recipes by name or path, and reads one with all that it extends."""

import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from hyperquant.config.plain_yaml import read_mapping
from hyperquant.config.schema import Recipe
from hyperquant.config.validation import section, without_mistakes
from hyperquant.core.errors import Problem, RequestError, suggest
from hyperquant.core.locations import SHIPPED_RECIPES, absolute

MAX_EXTENDS = 16
_SUFFIXES = (".yaml", ".yml")


def available() -> dict[str, Path]:
    """Every recipe that has a name. The user's ./recipes wins over a shipped recipe."""
    return _recipes_in(SHIPPED_RECIPES) | _recipes_in(Path("recipes"))


def load(name: str) -> tuple[dict[str, Any], list[Problem]]:
    """The sound keys of a recipe, with `extends` worked in, and the mistakes in its files."""
    files: list[Path] = []
    data: dict[str, Any] = {}
    problems: list[Problem] = []
    wanted: object = name
    where = "recipe"
    try:
        while wanted is not None:
            path = _find(str(wanted), where, files)
            files.append(path)
            label = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            own = _with_lowercase_keys(read_mapping(path, label), Recipe, label)
            wanted, where = own.pop("extends", None), f"{label}: extends"
            own, mistakes = without_mistakes(Recipe, own, label)
            problems += mistakes
            data = extend(_with_paths_from(path.parent, own), data)
    except RequestError as error:
        problems += error.problems
    return data, problems


def dump(recipe: Recipe, command: str) -> str:
    """A self-contained recipe file, opened by the command that runs it."""
    body = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    return f"# {' '.join(command.splitlines())}\n{body}"


def _recipes_in(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.glob("*")) if path.suffix.lower() in _SUFFIXES and path.is_file())
    return {path.stem.lower(): path.resolve() for path in files}


def _find(name: str, where: str, children: list[Path]) -> Path:
    """The file meant by `name`, as seen from the last of the recipes that extend it."""
    folder = children[-1].parent if children else Path.cwd()
    if len(children) >= MAX_EXTENDS:
        raise RequestError(Problem(where, f"The chain is over {MAX_EXTENDS} recipes long.", "Merge some."))
    if os.sep in name or name.lower().endswith(_SUFFIXES):
        candidates = [absolute(name, folder)]
        if not os.path.isfile(candidates[0]):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            fix = "Check the path, or see the named recipes with `hyperquant list`."
            raise RequestError(Problem(where, f"There is no file {candidates[0]}.", fix))
    else:
        folders = [*([folder] if children else []), Path("recipes"), SHIPPED_RECIPES]
        candidates = [found for place in folders if (found := _recipes_in(place).get(name.lower()))]
        if not candidates:
            raise RequestError(Problem(where, f"There is no recipe '{name[:80]}'.", suggest(name, available())))
    # Passing over the children lets the user's own fp8.yaml extend the shipped fp8.
    if fresh := [path for path in candidates if path not in children]:
        return fresh[0]
    raise RequestError(Problem(where, f"'{name}' extends itself, in a circle.", "Remove one `extends`."))


def _with_lowercase_keys(data: dict[Any, Any], schema: type[BaseModel], label: str) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for typed, value in data.items():
        key = str(typed).lower()
        if key in result:
            raise RequestError(Problem(label, f"The key {key} is given twice.", "Keep one."))
        inner = section(schema, key)
        if inner and value is None:
            continue  # A section whose lines are all commented out.
        result[key] = _with_lowercase_keys(value, inner, label) if inner and isinstance(value, dict) else value
    return result


def _with_paths_from(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    """A recipe travels with its text files, so a path that exists beside it means that file."""
    for part, key in (("calibration", "dataset"), ("evaluation", "text"), ("evaluation", "perplexity")):
        name = data.get(part, {}).get(key)
        if isinstance(name, str) and os.path.isfile(absolute(name, folder)):  # noqa: PTH113
            data[part][key] = str(absolute(name, folder))
    return data


def extend(base: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    if "model" in child:
        base.pop("revision", None)
    # The child's keys come last, since the last pattern in `layers` wins.
    merged = {key: value for key, value in base.items() if key not in child}
    for key, value in child.items():
        both_are_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = extend(base[key], value) if both_are_mappings else value
    return merged
