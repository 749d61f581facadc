"""Gives lm-eval the data files beside a task's YAML. By itself it looks for them only in the working folder."""

from pathlib import Path
from typing import Any

from lm_eval.tasks._factory import TaskFactory

from hyperquant.planning.task_files import folders_of, with_full_paths


class FactoryWithLocalData(TaskFactory):  # type: ignore[misc]
    """Builds tasks as lm-eval does. Those that are defined in `task_dir` get the full paths of their data."""

    def __init__(self, task_dir: Path) -> None:
        super().__init__()
        self._task_dir = task_dir
        self.own_configs: list[dict[str, Any]] = []
        """Those that have been read from `task_dir` so far."""

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config: dict[str, Any] = super()._load_full_config(entry, overrides)
        if entry.yaml_path is None or not entry.yaml_path.is_relative_to(self._task_dir):
            return config
        config = with_full_paths(config, folders_of(entry.yaml_path), config.get("dataset_path"))
        self.own_configs.append(config)
        return config
