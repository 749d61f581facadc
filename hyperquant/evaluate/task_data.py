"""Finds the data files of a user's own task beside its YAML. lm-eval looks for them only in the working folder."""

import glob
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._yaml_loader import load_yaml

_NOT_DATA = (".yaml", ".py", ".pyc", ".md")


class FactoryWithLocalData(TaskFactory):  # type: ignore[misc]
    """Builds tasks as lm-eval does. Those that are defined in `task_dir` get the full paths of their data."""

    def __init__(self, task_dir: Path) -> None:
        super().__init__()
        self._task_dir = task_dir

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config: dict[str, Any] = super()._load_full_config(entry, overrides)
        if entry.yaml_path is None or not entry.yaml_path.is_relative_to(self._task_dir):
            return config
        return _with_full_paths(config, _folders_of(entry.yaml_path), config.get("dataset_path"))


def _folders_of(file: Path) -> list[Path]:
    """The folder of a task's file, and then those of the files that it includes, of which the last has most say."""
    folders = [file.resolve().parent]
    included = load_yaml(file, resolve_func=False, recursive=False).get("include", [])
    if not isinstance(included, list):
        included = [included]
    for name in reversed(included):
        folders += _folders_of(folders[0] / name)
    return folders


def _with_full_paths(config: dict[str, Any], folders: list[Path], dataset_path: Any) -> dict[str, Any]:
    """Returns a task's or a group's config, with each path that leads to something in one of `folders` made full."""
    config = dict(config)
    dataset_path = config.get("dataset_path", dataset_path)
    options = config.get("dataset_kwargs")
    if not _is_a_file_format(dataset_path):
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
                member = _with_full_paths(member, folders, dataset_path)
            members.append(member)
        config["task"] = members
    return config


def _is_a_file_format(dataset_path: Any) -> bool:
    """Whether it names a reader of files, such as json or csv. With none, the task has its own reader."""
    if not isinstance(dataset_path, str):
        return True
    return dataset_path.isidentifier() and find_spec(f"datasets.packaged_modules.{dataset_path}") is not None


def _full_folder(name: Any, folders: list[Path]) -> Any:
    for folder in folders:
        path = folder / str(name)
        # A folder of more tasks may be named like a data set on the hub.
        if any(file.is_file() and file.suffix not in _NOT_DATA for file in path.rglob("*")):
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
