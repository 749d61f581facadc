"""Finds the data files of a user's own task beside its YAML, both for the job that reads them and for their digest."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

_NOT_DATA = (".yaml", ".py", ".pyc", ".md")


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
        config["dataset_kwargs"] = options | {"data_files": _full_files(options["data_files"], folders)}

    # A group may define its tasks in its own file.
    if isinstance(config.get("task"), list):
        members = []
        for member in config["task"]:
            if isinstance(member, dict):
                member = with_full_paths(member, folders, dataset_path)
            members.append(member)
        config["task"] = members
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


def _full_files(files: Any, folders: list[Path]) -> Any:
    """`files` is a pattern, a list of them, a map from split to either, or a list of {split, path}."""
    if isinstance(files, str):
        return _full_pattern(files, folders)
    if isinstance(files, dict):
        return {split: _full_files(patterns, folders) for split, patterns in files.items()}
    if not isinstance(files, list):
        return files
    full = []
    for item in files:
        if isinstance(item, dict) and "path" in item:
            full.append(item | {"path": _full_files(item["path"], folders)})
        else:
            full.append(_full_files(item, folders))
    return full


def _full_pattern(pattern: str, folders: list[Path]) -> str:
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
