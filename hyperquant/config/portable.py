"""The paths in a recipe: written so that the recipe can travel, and found again wherever it has gone."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from glob import escape
from itertools import chain
from pathlib import Path
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.digests import BASE_KEY, MODEL_KEY, PATH_KEYS, PathKey, content_digest
from hyperquant.config.schema import Recipe
from hyperquant.core.locations import absolute

_CONFIGS_OF_A_MODEL = ("config.json", "adapter_config.json")


def relative_path(path: str | Path, folder: Path | None) -> str:
    """Returns an absolute path as a recipe in `folder` writes it. For no folder, only its last name is left."""
    relative = Path(path).name
    if folder:
        relative = os.path.relpath(path, folder)
    if relative == os.curdir or Path(relative).parts[:1] == (os.pardir,):
        return relative
    # Without the dot it could be taken for a hub id.
    return f"./{relative}"


def with_relative_paths(recipe: Recipe, folder: Path | None) -> Recipe:
    """Returns a resolved recipe with its paths as `relative_path` gives them.

    In a folder, a path that has no digest stays absolute, since nothing could tell whether it was found again.
    """
    data = recipe.model_dump()
    for key in PATH_KEYS:
        value = key.value(data)
        if not value or not Path(value).is_absolute() or (folder and not _digest(key, data)):
            continue
        change: dict[str, Any] = {key.key: relative_path(value, folder)}
        if key.section:
            change = {key.section: getattr(recipe, key.section).model_copy(update=change)}
        recipe = recipe.model_copy(update=change)
    return recipe


def with_paths_from(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of a recipe in `folder`, with the files that they name by their absolute paths."""
    for key in PATH_KEYS:
        name = key.value(data)
        # A bare word, such as general, names a source even beside a file of that name.
        if name is None or name.isalpha():
            continue
        digest = _digest(key, data)
        path = absolute(name, folder)
        if digest and name.startswith((".", "/", "~")):
            if not _can_be(key, path):
                path = _found_elsewhere(key, digest, name, folder) or path
        elif not _is_meant_beside(key, name, path):
            continue
        key.holder(data)[key.key] = str(path)
    return data


def models_found_by_name(folder: Path, written: dict[str, Any], found: dict[str, Any]) -> tuple[str, ...]:
    """Returns the paths of the models in `found` that are not where the keys `written` in `folder` have them."""
    paths = []
    for key in (MODEL_KEY, BASE_KEY):
        name, path = key.value(written), key.value(found)
        if name and path and path not in (name, str(absolute(name, folder))):
            paths.append(path)
    return tuple(paths)


def first_match(key: PathKey, digest: str, places: Iterator[Path]) -> Path | None:
    """Returns the first of these places that has a text with this digest, or a model. The plan compares a model."""
    from hyperquant.core.run_files import MODEL, RESULT  # A recipe that finds its files needs no result.

    for place in places:
        is_an_export = place.name == MODEL and os.path.exists(place.parent / RESULT)  # noqa: PTH110
        if not _can_be(key, place) or is_an_export:
            continue
        with suppress(OSError):
            if key.is_model or content_digest(place) == digest:
                return place.resolve()
    return None


def places_under(folder: Path, name: str) -> Iterator[Path]:
    """Yields where a file of this name may be in a folder: in it, or in one of its subfolders."""
    yield folder / name
    with suppress(OSError, ValueError):
        yield from sorted(folder.glob(f"[!.]*/{escape(name)}"))


def before_the_move(name: str, folder: Path) -> Path | None:
    """Returns what a path in a run's recipe meant where the run was made. The folder may have moved since."""
    from hyperquant.core.run_files import RESULT

    with suppress(OSError, ValueError, LookupError, TypeError):
        return absolute(name, Path(json.loads((folder / RESULT).read_bytes())["run_folder"]))
    return None


def forget_replaced_digests(base: dict[str, Any], child: dict[str, Any]) -> None:
    """Removes from the keys of `base` the digest of each file in whose place `child` names its own."""
    digests = base.get("digests") or {}
    for key in PATH_KEYS:
        if key.key in key.holder(child):
            digests.pop(key.name, None)


def _is_meant_beside(key: PathKey, name: str, path: Path) -> bool:
    """A recipe travels with its texts. A model's path starts from the working folder, unless nothing is there."""
    if key.is_model:
        return name.startswith(".") and _can_be(key, path) and not _can_be(key, absolute(name))
    return _can_be(key, path)


def _found_elsewhere(key: PathKey, digest: str, name: str, folder: Path) -> Path | None:
    """Where the run read a file, it may have changed since. Anywhere else, a text must have the digest."""
    original = before_the_move(name, folder)
    if original is None or not _can_be(key, original):
        return first_match(key, digest, _other_places(name, folder))
    return first_match(key, digest, chain([original], _other_places(name, folder))) or original


def _other_places(name: str, folder: Path) -> Iterator[Path]:
    """Yields where a file may be that is not where the recipe in `folder` says, the likeliest first."""
    parts = [part for part in Path(name).parts if part not in (os.pardir, os.sep)]
    if not parts:
        return
    for base in (folder, Path.cwd(), *folder.parents):
        yield base.joinpath(*parts)
    for start in range(1, len(parts)):
        for base in (folder, Path.cwd(), folder.parent):
            yield base.joinpath(*parts[start:])
    for base in (folder, Path.cwd()):
        yield from places_under(base, parts[-1])


def _can_be(key: PathKey, path: Path) -> bool:
    # Unlike Path's methods, these do not raise on an overlong name or on a folder that may not be read.
    is_file = os.path.isfile(path)  # noqa: PTH113
    if not key.is_model:
        return is_file
    if is_file:
        return any(path.suffix.lower() == entry.suffix for entry in catalog.formats().values())
    return any(os.path.isfile(path / config) for config in _CONFIGS_OF_A_MODEL)  # noqa: PTH113


def _digest(key: PathKey, data: dict[str, Any]) -> str | None:
    digest: str | None = (data.get("digests") or {}).get(key.name)
    return digest
