"""Hands a sweep's jobs to one of Hydra's launchers."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext

from hyperquant.config import overrides
from hyperquant.config.compose import our_hydra
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.jobs.sweep.child import Child, run_child, visible_gpus


@dataclass
class _Task:
    """Hydra's task function. Launchers pickle it."""

    folder: Path
    children: list[Child] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)

    def __call__(self, config: Any) -> int:
        return run_child(self.children[config.job], self.gpus, self.folder)


class Launcher:
    def __init__(self, settings: dict[str, str], folder: Path) -> None:
        """Checks the `hydra…` settings, and starts nothing."""
        self._words = [f"{key}={value}" for key, value in settings.items()]
        self._words.append(f"hydra.sweep.dir={overrides.quoted(str(folder))}")
        self._task = _Task(folder)
        with self._composed() as config:
            self._kind = config.hydra.launcher._target_
        if "joblib" in self._kind:
            self._task.gpus = visible_gpus()
            if "hydra.launcher.n_jobs" not in settings:
                self._words.append(f"hydra.launcher.n_jobs={len(self._task.gpus) or 1}")

    def launch_alone(self, children: list[Child]) -> list[int | str]:
        """For timings: on this machine they go in turn, and see every GPU. Slurm keeps its jobs apart itself."""
        if "Slurm" in self._kind:
            return self.launch(children)
        return [run_child(child, [], self._task.folder) for child in children]

    def launch(self, children: list[Child]) -> list[int | str]:
        """Each job's exit code, or why the launcher lost it."""
        self._task.children = children
        if not children:
            return []
        with self._composed() as config:
            context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=Callbacks(config))
            launcher = Plugins.instance().instantiate_launcher(context, self._task, config)

            def launch(numbers: list[int]) -> list[int | str]:
                try:
                    done = launcher.launch([[f"job={number}"] for number in numbers], numbers[0])
                    return [job.return_value for job in done]
                except Exception as error:  # Each launcher has errors of its own.
                    return [first_line(error)] * len(numbers)

            if "submitit" not in self._kind:
                return launch(list(range(len(children))))
            # Given all jobs at once, this launcher stops waiting for the rest as soon as Slurm kills one.
            with ThreadPoolExecutor(config.hydra.launcher.get("array_parallelism", len(children))) as pool:
                return [codes[0] for codes in pool.map(launch, ([number] for number in range(len(children))))]

    @contextmanager
    def _composed(self) -> Iterator[Any]:
        root = logging.getLogger()
        handlers, level = list(root.handlers), root.level
        try:
            with our_hydra():
                try:
                    config = compose("sweep", self._words, return_hydra_config=True)
                except HydraException as error:
                    fix = "The launcher `parallel` needs the joblib extra; `slurm` and `submitit_local`, the slurm one."
                    raise RequestError(Problem("hydra", f"{first_line(error)}.", fix)) from error
                yield config
        finally:
            root.handlers, root.level = handlers, level
