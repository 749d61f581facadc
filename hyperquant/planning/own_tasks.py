"""Finds the files of the user's own lm-eval tasks, and their digests, without lm-eval and without their code."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config.digests import content_digest
from hyperquant.core.cache import digest
from hyperquant.core.locations import absolute

_KEYS_WITH_PATHS = ("dataset_path", "data_files", "data_dir")
_FUNCTION = re.compile(r"([\w.]+)\.\w+")
_NOT_DATA = (".yaml", ".py", ".pyc", ".md")


def task_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each of these tasks, groups and tags that the folder defines.

    It covers the YAML's settings, and the contents of the files that they name, wherever those lie.
    """
    definitions = _definitions(folder)
    return {name: digest(_contents(name, definitions, set())) for name in names if name in definitions}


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
            options["data_files"] = _for_each_pattern(options["data_files"], partial(_file_contents, is_in_a_folder))
    if isinstance(config.get("task"), list):
        config["task"] = [_with_data(it, dataset_path) if isinstance(it, dict) else it for it in config["task"]]
    return config


def _folder_contents(name: str) -> Any:
    """The files' names count too, since they choose the splits, as a README.md may."""
    folder = absolute(name)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return name
    files = (*data_in(folder), *folder.glob("README.md"))
    return {file.relative_to(folder).as_posix(): content_digest(file) for file in files}


def _file_contents(is_in_a_folder: bool, files: str) -> Any:
    inside, _, pattern = files.rpartition("::")
    if is_in_a_folder and not Path(pattern).is_absolute():
        return files
    matches = sorted(glob.glob(pattern, recursive=True)) or [pattern]  # noqa: PTH207 (it may be absolute)
    contents = [content_digest(Path(match)) for match in matches if os.path.isfile(match)]  # noqa: PTH113
    return [inside, *contents] if contents else files


def _for_each_pattern(files: Any, change: Callable[[str], Any]) -> Any:
    """`files` is a pattern, a list of them, a map from split to either, or a list of {split, path}."""
    if isinstance(files, list):
        return [_for_each_pattern(item, change) for item in files]
    if isinstance(files, dict):
        return {key: item if key == "split" else _for_each_pattern(item, change) for key, item in files.items()}
    return change(files) if isinstance(files, str) else files


def _names(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return _names(value.get("group")) + _names(value.get("task"))
    return list(chain.from_iterable(map(_names, value or ())))


def read_task(file: Path) -> dict[str, Any]:
    """Returns the keys of one file, with every value as text, a !function too."""
    # lm-eval reports a file that cannot be read.
    with suppress(OSError, yaml.YAMLError):
        config = yaml.load(file.read_bytes(), yaml.CBaseLoader)
        if isinstance(config, dict):
            return config
    return {}


def included_by(config: dict[str, Any], file: Path) -> list[Path]:
    """Returns the files that a config in `file` includes, of which the last has most say."""
    names = config.get("include", [])
    if not isinstance(names, list):
        names = [names]
    return [(file.resolve().parent / str(name)).resolve() for name in names]


def folders_of(file: Path, includers: tuple[Path, ...] = ()) -> list[Path]:
    """Returns the folder of a task's file, and then those of the files that it includes."""
    file = file.resolve()
    folders = [file.parent]
    for included in reversed(included_by(read_task(file), file)):
        if included not in includers:
            folders += folders_of(included, (*includers, file))
    return folders


def data_in(folder: Path) -> Iterator[Path]:
    """Yields the files under a folder that may hold rows. As for the datasets library, hidden ones do not count."""
    for file in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.is_file() and file.suffix not in _NOT_DATA and not is_hidden:
            yield file


def with_full_paths(config: dict[str, Any], folders: list[Path], dataset_path: Any) -> dict[str, Any]:
    """Returns a task's or a group's config, with each path that leads to something in one of `folders` made full."""
    config = dict(config)
    dataset_path = config.get("dataset_path", dataset_path)
    options = config.get("dataset_kwargs")
    if not is_a_file_format(dataset_path):
        # The other paths lie inside this data set, which is a folder or on the hub.
        if "dataset_path" in config:
            config["dataset_path"] = _full_folder(dataset_path, folders)
    elif isinstance(options, dict) and options.get("data_dir"):
        config["dataset_kwargs"] = options | {"data_dir": _full_folder(options["data_dir"], folders)}
    elif isinstance(options, dict) and "data_files" in options:
        files = _for_each_pattern(options["data_files"], partial(_full_pattern, folders))
        config["dataset_kwargs"] = options | {"data_files": files}

    # A group may define its tasks in its own file.
    if isinstance(config.get("task"), list):
        members = config["task"]
        config["task"] = [with_full_paths(it, folders, dataset_path) if isinstance(it, dict) else it for it in members]
    return config


def is_a_file_format(dataset_path: Any) -> bool:
    """Whether it names a reader of files, such as json or csv. With none, the task has its own reader."""
    if not isinstance(dataset_path, str):
        return True
    # Its files are searched, since a plan should not wait for its import.
    datasets = find_spec("datasets")
    if not dataset_path.isidentifier() or datasets is None or datasets.origin is None:
        return False
    return os.path.isdir(Path(datasets.origin).parent / "packaged_modules" / dataset_path)  # noqa: PTH112


def _full_folder(name: Any, folders: list[Path]) -> Any:
    for folder in folders:
        path = folder / str(name)
        # A folder of more tasks may be named like a data set on the hub.
        if any(data_in(path)):
            return str(path.resolve())
    return name


def _full_pattern(folders: list[Path], pattern: str) -> str:
    # In zip://rows.jsonl::data.zip, the last part is the file.
    inside, separator, outermost = pattern.rpartition("::")
    if "://" in outermost or Path(outermost).is_absolute():
        return pattern
    for folder in folders:
        if glob.glob(outermost, root_dir=folder, recursive=True):  # noqa: PTH207 (Path.glob raises on `**.jsonl`)
            if separator:
                return f"{inside}::{folder / outermost}"
            return f"{glob.escape(str(folder))}/{outermost}"
    return pattern
