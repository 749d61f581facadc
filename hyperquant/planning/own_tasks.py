"""Digests of the user's own lm-eval tasks, found without lm-eval and without running any of their code."""

import os
import re
from collections.abc import Iterable
from glob import glob
from pathlib import Path
from typing import Any

from hyperquant.config.digests import content_digest
from hyperquant.core.cache import digest
from hyperquant.core.locations import absolute
from hyperquant.planning.task_files import (
    data_in,
    folders_of,
    included_by,
    is_a_file_format,
    read_task,
    with_full_paths,
)

_KEYS_WITH_PATHS = ("dataset_path", "data_files", "data_dir")
_FUNCTION = re.compile(r"([\w.]+)\.\w+")


def task_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each of these tasks, groups and tags that the folder defines.

    It covers the YAML's settings, and the contents of the files that they name, wherever those lie.
    """
    definitions = _definitions(folder)
    digests = {}
    for name in names:
        if name in definitions:
            digests[name] = digest(_contents(name, definitions, set()))
    return digests


def _definitions(folder: Path) -> dict[str, list[Path]]:
    """The files that define each name."""
    definitions: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*.yaml")):
        config = read_task(file)
        for name in (*_names(config.get("group") or config.get("task")), *_names(config.get("tag"))):
            definitions.setdefault(name, []).append(file)
    return definitions


def _contents(name: str, definitions: dict[str, list[Path]], seen: set[str]) -> list[Any]:
    seen.add(name)
    contents: list[Any] = []
    for file in definitions[name]:
        config = _with_includes(read_task(file), (file.resolve(),))
        contents.append(_with_data(with_full_paths(config, folders_of(file), None), None))
        for member in _names(config.get("task")):
            if member in definitions and member not in seen:
                contents.append(_contents(member, definitions, seen))
    return contents


def _with_includes(value: Any, files: tuple[Path, ...], key: str = "") -> Any:
    """Works in what a value includes, and the digests of its functions' code. It is from the last of `files`."""
    if isinstance(value, list):
        return [_with_includes(item, files, key) for item in value]
    if isinstance(value, dict):
        settings: dict[str, Any] = {}
        for file in included_by(value, files[-1]):
            if file not in files:
                settings |= _with_includes(read_task(file), (*files, file))
        for inner_key, item in value.items():
            if inner_key != "include":
                settings[inner_key] = _with_includes(item, files, inner_key)
        return settings

    if key in _KEYS_WITH_PATHS and value.lower() in ("", "~", "null"):
        return None
    function = _FUNCTION.fullmatch(value)
    if function:
        module = files[-1].parent / f"{function[1].replace('.', '/')}.py"
        if os.path.isfile(module):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return [value, content_digest(module)]
    return value


def _with_data(config: dict[str, Any], dataset_path: Any) -> dict[str, Any]:
    """Puts what the data holds in the place of its paths, which are full, or else start from the working folder."""
    config = dict(config)
    dataset_path = config.get("dataset_path", dataset_path)
    is_in_a_folder = not is_a_file_format(dataset_path)
    if is_in_a_folder and "dataset_path" in config:
        config["dataset_path"] = _folder_contents(dataset_path)
    if isinstance(config.get("dataset_kwargs"), dict):
        options = config["dataset_kwargs"] = dict(config["dataset_kwargs"])
        if options.get("data_dir") and not is_in_a_folder:
            options["data_dir"] = _folder_contents(str(options["data_dir"]))
            is_in_a_folder = True
        if "data_files" in options:
            options["data_files"] = _file_contents(options["data_files"], is_in_a_folder)
    if isinstance(config.get("task"), list):
        members = []
        for member in config["task"]:
            if isinstance(member, dict):
                member = _with_data(member, dataset_path)
            members.append(member)
        config["task"] = members
    return config


def _folder_contents(name: str) -> Any:
    """The files' names count too, since they choose the splits, as a README.md may."""
    folder = absolute(name)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return name
    contents = {}
    for file in (*data_in(folder), *folder.glob("README.md")):
        contents[file.relative_to(folder).as_posix()] = content_digest(file)
    return contents


def _file_contents(files: Any, is_in_a_folder: bool) -> Any:
    if isinstance(files, list):
        return [_file_contents(item, is_in_a_folder) for item in files]
    if isinstance(files, dict):
        by_split = dict(files)
        for key in files.keys() - {"split"}:
            by_split[key] = _file_contents(files[key], is_in_a_folder)
        return by_split
    if not isinstance(files, str):
        return files
    inside, _, pattern = files.rpartition("::")
    if is_in_a_folder and not Path(pattern).is_absolute():
        return files
    contents = []
    for match in sorted(glob(pattern, recursive=True)) or [pattern]:  # noqa: PTH207 (it may be absolute)
        if os.path.isfile(match):  # noqa: PTH113
            contents.append(content_digest(Path(match)))
    if not contents:
        return files
    return [inside, *contents]


def _names(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return _names(value.get("group")) + _names(value.get("task"))
    names = []
    for item in value or ():
        names += _names(item)
    return names
