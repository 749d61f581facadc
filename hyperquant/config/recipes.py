"""Finds recipes by name, path or address on the hub, and reads one with all that it extends."""

import os
import shlex
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from hyperquant.config import catalog, hub_recipe
from hyperquant.config.bases import held_and_dropped
from hyperquant.config.plain_yaml import SUFFIXES, files_in, plain_copy, read_mapping
from hyperquant.config.portable import forget_replaced_digests, models_found_by_name, with_paths_from
from hyperquant.config.schema import Recipe
from hyperquant.config.validation import section, without_mistakes
from hyperquant.core.errors import Problem, RequestError, shorten, suggest
from hyperquant.core.locations import SHIPPED_RECIPES, absolute

MAX_EXTENDS = 16


@dataclass(frozen=True)
class Link:
    """One recipe in a chain of `extends`."""

    keys: dict[str, Any]
    file: Path | None = None
    found_by_name: tuple[str, ...] = ()
    """The paths of its models that were not where it says. Only their digests can show them to be the right ones."""


def available(config_dir: Path | None = None) -> dict[str, Path]:
    """Return the file of every recipe that has a name. The user's own wins over a shipped recipe."""
    found: dict[str, Path] = {}
    for folder in _folders(config_dir):
        found = files_in(folder) | found
    return found


def load(name: str | Mapping[str, Any], config_dir: Path | None = None) -> tuple[dict[str, Any], list[Problem]]:
    """Return the valid keys of the recipe with this name or path, `extends` worked in, and its files' mistakes.

    A mapping is read as a file in the working folder would be.
    """
    problems: list[Problem] = []
    return merged(load_chain(name, config_dir, problems)), problems


def shipped(name: str) -> dict[str, Any]:
    """Return the keys of a shipped recipe, even if the user has one of that name."""
    return load(str(SHIPPED_RECIPES / f"{name}.yaml"))[0]


def load_chain(name: str | Mapping[str, Any], config_dir: Path | None, problems: list[Problem]) -> list[Link]:
    """Like `load`, but return the recipe and each one that it extends by itself, and add to these `problems`."""
    chain: list[Link] = []
    wanted: object = name
    where = "recipe"
    try:
        if isinstance(name, Mapping):
            written, wanted = _valid_keys(plain_copy(name, where), where, problems)
            chain.append(Link(with_paths_from(Path.cwd(), written)))
        while wanted is not None:
            is_strangers = hub_recipe.is_on_the_hub(str(wanted))
            if is_strangers:
                label = str(wanted)
                path = hub_recipe.fetch(label, where)
            else:
                path = _find(str(wanted), where, [link.file for link in chain if link.file], config_dir)
                label = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            written, wanted = _valid_keys(read_mapping(path, label), label, problems)
            where = f"{label}: extends"
            if is_strangers:
                own = hub_recipe.confined(deepcopy(written))
                wanted = _shipped(wanted, where)
            else:
                own = with_paths_from(path.parent, deepcopy(written))
            chain.append(Link(own, path, models_found_by_name(path.parent, written, own)))
    except RequestError as error:
        problems += error.problems
    return chain


def _valid_keys(data: dict[Any, Any], label: str, problems: list[Problem]) -> tuple[dict[str, Any], object]:
    """Return the keys that the schema takes, and what they extend. The others are added to `problems`."""
    keys = _with_lowercase_keys(data, Recipe, label)
    extended = keys.pop("extends", None)
    valid, mistakes = without_mistakes(Recipe, keys, label)
    problems += mistakes
    return valid, extended


def merged(chain: list[Link]) -> dict[str, Any]:
    """Return the keys of the first recipe in a chain, with all that it extends worked in."""
    data: dict[str, Any] = {}
    for link in chain:
        data = extend(base=deepcopy(link.keys), child=data)
    held, _ = held_and_dropped(link.keys for link in reversed(chain))
    for key, value in (("base_model", held.name), ("base_revision", held.revision)):
        if value is None:
            data.pop(key, None)
    if held.digest is None and data.get("digests"):
        data["digests"].pop("base_model", None)
    return data


def extend(base: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of `base` with those of `child` laid over them; mappings merge, and other values replace.

    If the child names a model, the base loses its own model's revision and digest.
    """
    forget_replaced_digests(base, child)
    if "model" in child:
        base.pop("revision", None)
    return laid_over(base, child)


def laid_over(base: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Return two mappings merged, with the child's keys last, since the last pattern in `layers` wins."""
    keys = {key: value for key, value in base.items() if key not in child}
    for key, value in child.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            keys[key] = laid_over(base[key], value)
        else:
            keys[key] = value
    return keys


def dump(recipe: Recipe, command: str) -> str:
    """Return the text of a self-contained recipe file, which opens with the `command` that runs it."""
    one_line = " ".join(command.splitlines())
    return f"# {one_line}\n{as_yaml(recipe)}"


def as_yaml(recipe: Recipe, **options: Any) -> str:
    """Return the recipe's keys as YAML, in their order. The `options` are those of pydantic's `model_dump`."""
    return yaml.safe_dump(recipe.model_dump(mode="json", **options), sort_keys=False, allow_unicode=True)


def _folders(config_dir: Path | None) -> list[Path]:
    """Return the folders in which a recipe's name is looked up, the nearest first."""
    if config_dir is None:
        return [Path("recipes"), SHIPPED_RECIPES]
    return [config_dir / "recipe", config_dir / "recipes", Path("recipes"), SHIPPED_RECIPES]


def _shipped(name: object, where: str) -> Path | None:
    """Return the file of the recipe that a stranger's extends. It may not be one of the user's."""
    if name is None:
        return None
    path = files_in(SHIPPED_RECIPES).get(str(name).lower())
    if path is None:
        message = f"A recipe from the hub may extend only a shipped recipe, and '{shorten(str(name))}' is none."
        raise RequestError(Problem(where, message, "Download it, read it, and name your copy with recipe=PATH."))
    return path


def _find(name: str, where: str, children: list[Path], config_dir: Path | None) -> Path:
    """Return the file meant by `name`, as seen from the last of the recipes that extend it."""
    if len(children) >= MAX_EXTENDS:
        raise RequestError(Problem(where, f"The chain is over {MAX_EXTENDS} recipes long.", "Merge some."))
    childs_folder = children[-1].parent if children else None
    _refuse_a_run(name, where)

    if os.sep in name or name.lower().endswith(SUFFIXES):
        candidates = [absolute(name, childs_folder)]
        if not os.path.isfile(candidates[0]):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            fix = "Check the path, or see the named recipes with `hyperquant list`."
            raise RequestError(Problem(where, f"There is no file {candidates[0]}.", fix))
    else:
        candidates = _files_named(name, childs_folder, where, config_dir)
    # Passing over the children lets the user's own fp8.yaml extend the shipped fp8.
    for path in candidates:
        if path not in children:
            return path
    raise RequestError(Problem(where, f"'{name}' extends itself, in a circle.", "Remove one `extends`."))


def _refuse_a_run(name: str, where: str) -> None:
    """A result is YAML too, and each of its keys would be reported as a mistake."""
    folder = Path(name).parent if Path(name).name == "result.json" else Path(name)
    if name.lower() not in available() and os.path.isfile(folder / "recipe.yaml"):  # noqa: PTH113 (as above)
        fix = f"Use recipe={shlex.quote(str(folder / 'recipe.yaml'))}."
        raise RequestError(Problem(where, f"{name} is a run or its result, and not its recipe.", fix))


def _files_named(name: str, childs_folder: Path | None, where: str, config_dir: Path | None) -> list[Path]:
    """Return the recipes of this name, the nearest first."""
    folders = _folders(config_dir)
    if childs_folder:
        folders.insert(0, childs_folder)
    files = [path for folder in folders if (path := files_in(folder).get(name.lower()))]
    if not files:
        fix = suggest(name, available(config_dir))
        scheme = catalog.default_format().aliases.get(name.lower(), name)
        if scheme.lower() in catalog.schemes():
            fix = f"That is a scheme. Use quantize={scheme}, or one of the recipes in `hyperquant list`."
        raise RequestError(Problem(where, f"There is no recipe '{shorten(name)}'.", fix))
    return files


def _with_lowercase_keys(data: dict[Any, Any], schema: type[BaseModel], label: str) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for typed_key, value in data.items():
        key = str(typed_key).lower()
        if key in result:
            raise RequestError(Problem(label, f"The key {key} is given twice.", "Keep one."))
        inner_schema = section(schema, key)
        if inner_schema and value is None:
            continue  # A section whose lines are all commented out.
        if inner_schema and isinstance(value, dict):
            value = _with_lowercase_keys(value, inner_schema, label)
        result[key] = value
    return result
