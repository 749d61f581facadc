"""Finds lm-eval's tasks and fetches their data, before anything is quantized."""

import json
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks import TaskManager

from hyperquant.config.schema import Evaluation, Request
from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, did_you_mean, first_line
from hyperquant.core.locations import absolute, writable
from hyperquant.core.spelling import nearest
from hyperquant.evaluate.task_data import FactoryWithLocalData
from hyperquant.evaluate.task_rows import require_readable_files, row_problems
from hyperquant.planning.own_tasks import task_digests

_KEY = "recipe.evaluation.tasks"
_MOST_ROWS_NAMED = 10


@dataclass(frozen=True)
class Tasks:
    """The lm-eval tasks of one evaluation, by name, with their data loaded."""

    tasks: dict[str, Any]
    pools: dict[str, list[str]]
    """The groups, such as mmlu, whose score is the mean over all of their tasks' samples."""
    code: str
    """A digest of the user's task folder."""

    def key(self, name: str, options: Evaluation) -> str:
        """Returns a digest of all about the task `name` that affects its scores, for the cache."""
        task = self.tasks[name]
        shots = None
        if task.config.num_fewshot:
            shots = task.fewshot_docs()
        config = dict(task.dump_config())
        config.pop("fewshot_config", None)
        fewshot_texts = {}
        if task.config.fewshot_config:
            for key, value in vars(task.config.fewshot_config).items():
                if isinstance(value, str):
                    fewshot_texts[key] = value
        documents = list(islice(task.eval_docs, options.limit))
        parts = [config, fewshot_texts, documents, list(shots or ()), self.code]
        return cache.digest(json.dumps(parts, default=_stable_name))


def _stable_name(value: Any) -> Any:
    """Names a function or an object without its address, which differs from run to run."""
    # A row may hold these. The JSON reader makes a timestamp of any text that looks like one.
    if isinstance(value, date | time | timedelta | Decimal | bytes):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__name__)


def load_tasks(request: Request) -> Tasks:
    """Returns the tasks that the request's recipe names, with their data. Raises RequestError for any it cannot use."""
    options = request.recipe.evaluation
    folder = None
    if request.task_dir:
        folder = absolute(request.task_dir)
    datasets.config.HF_DATASETS_CACHE = writable(Path(datasets.config.HF_DATASETS_CACHE))
    manager = _manager(options.tasks, folder)
    # Only names are passed on: lm-eval would also take a path to a YAML file, which can run code.
    _require_known(options.tasks, manager.all_tasks, folder)

    tasks: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    problems = []
    for name in options.tasks:
        try:
            loaded = manager.load([name])
        except Exception as error:  # A task runs its own code, and its data comes from anywhere.
            # The libraries' own errors name neither the file nor the row.
            for config in getattr(manager._factory, "own_configs", ()):
                require_readable_files(config)
            fix = f"Check the network and the task's files, or leave tasks out with '{_KEY}=[]'."
            problems.append(Problem(_KEY, f"{name} or its data cannot be had: {first_line(error)}.", fix))
            continue
        tasks |= loaded["tasks"]
        groups |= loaded["groups"]
    own = task_digests(folder, tasks) if folder else {}
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not request.trust_remote_code:
            problems.append(Problem(_KEY, f"{name} runs code that the model writes.", "Add trust_remote_code=true."))
        # As in lm-eval's own command, a task that says 0 shots keeps them.
        if task.config.num_fewshot is None or (options.num_fewshot is not None and task.config.num_fewshot != 0):
            task.set_config("num_fewshot", options.num_fewshot or 0)
        if name in own:
            problems += islice(row_problems(task), _MOST_ROWS_NAMED)
    if problems:
        raise RequestError(*problems)
    file_digests = cache.task_code_digests(folder) if folder else []
    return Tasks(tasks, _pools(groups), cache.digest(file_digests))


def _manager(names: tuple[str, ...], folder: Path | None) -> Any:
    """Indexing lm-eval's own tasks takes ten seconds, so it is left out when the user's folder is enough."""
    if not folder:
        return TaskManager(include_path=None)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=str(folder))
    manager._factory = FactoryWithLocalData(folder)
    return manager


def _require_known(names: tuple[str, ...], known: list[str], folder: Path | None) -> None:
    problems = []
    for name in names:
        if name in known:
            continue
        fix = "For a task of your own, add task_dir=FOLDER."
        if folder:
            fix = (
                f"A task of your own needs a file in {folder} that ends in .yaml, is valid YAML, and says `task: NAME`."
            )
        similar = nearest(name, known)
        if similar:
            fix = f"{did_you_mean(similar)} {fix}"
        problems.append(Problem(_KEY, f"There is no task '{name}'.", fix))
    if problems:
        raise RequestError(*problems)


def _pools(groups: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the tasks of each outermost group whose score is the mean over all of its samples."""
    pools = {}
    subgroups = set()
    for name, group in groups.items():
        if group.has_aggregation and all(metric.weight_by_size for metric in group.aggregate_metric_list):
            pools[name] = [task.task_name for task in group.get_all_tasks()]
            for subgroup in group.get_all_groups():
                subgroups.add(subgroup.name)
    for name in subgroups:
        pools.pop(name, None)
    return pools
