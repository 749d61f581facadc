"""Digests of the user's own lm-eval tasks, found without lm-eval and without running any of their code."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config.digests import content_digest
from hyperquant.core.cache import digest

_KEYS_WITH_FILES = ("include", "data_files", "data_dir")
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
        config = _read(file)
        for name in (*_names(config.get("group") or config.get("task")), *_names(config.get("tag"))):
            definitions.setdefault(name, []).append(file)
    return definitions


def _contents(name: str, definitions: dict[str, list[Path]], seen: set[str]) -> list[Any]:
    seen.add(name)
    contents = []
    for file in definitions[name]:
        config = _read(file)
        contents.append(_with_contents(config, (file,)))
        for member in _names(config.get("task")):
            if member in definitions and member not in seen:
                contents.append(_contents(member, definitions, seen))
    return contents


def _with_contents(value: Any, files: tuple[Path, ...], key: str = "") -> Any:
    """Puts what a file holds in the place of its path. The value is from the last of `files`, which include it."""
    if isinstance(value, list):
        return [_with_contents(item, files, key) for item in value]
    if isinstance(value, dict):
        settings = {}
        for inner_key, item in value.items():
            # Under data_files, the keys are the names of splits.
            settings[inner_key] = _with_contents(item, files, key if key == "data_files" else inner_key)
        return settings

    folder = files[-1].parent
    if key not in _KEYS_WITH_FILES:
        function = _FUNCTION.fullmatch(value)
        if function:
            module = folder / f"{function[1].replace('.', '/')}.py"
            if os.path.isfile(module):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                return [value, content_digest(module)]
        return value
    contents = []
    for path in _files_at(value, folder):
        if key != "include":
            contents.append(content_digest(path))
        elif path not in files:
            contents.append(_with_contents(_read(path), (*files, path)))
    return contents or value


def _files_at(pattern: str, folder: Path) -> list[Path]:
    """The files that a path or a pattern names, beside the YAML or else from the working folder."""
    for base in (folder, Path.cwd()):
        found = []
        for match in glob(pattern, root_dir=base, recursive=True) or [pattern]:  # noqa: PTH207 (it may be absolute)
            path = (base / match).resolve()
            found += [file for file in (path, *path.glob("*")) if file.is_file()]
        if found:
            return sorted(found)
    return []


def _read(file: Path) -> dict[str, Any]:
    # This loader takes every value as text, a !function too. lm-eval reports a file that cannot be read.
    with suppress(OSError, yaml.YAMLError):
        config = yaml.load(file.read_bytes(), yaml.CBaseLoader)
        if isinstance(config, dict):
            return config
    return {}


def _names(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return _names(value.get("group")) + _names(value.get("task"))
    names = []
    for item in value or ():
        names += _names(item)
    return names
