"""Finds lm-eval's tasks and fetches their data, before anything is quantized."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from hyperquant.config.schema import Evaluation, Request
from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, first_line, nearest
from hyperquant.core.locations import absolute

_KEY = "recipe.evaluation.tasks"


@dataclass(frozen=True)
class Tasks:
    tasks: dict[str, Any]
    pools: dict[str, list[str]]
    """The groups, such as mmlu, whose score is the mean over all of their tasks' samples."""
    code: str
    """A digest of the user's task folder."""

    def key(self, name: str, options: Evaluation) -> str:
        """All about a task that affects its scores."""
        task = self.tasks[name]
        shots = task.fewshot_docs() if task.config.num_fewshot else None
        config = {key: value for key, value in task.dump_config().items() if key != "fewshot_config"}
        shown = {
            key: value for key, value in vars(task.config.fewshot_config or Tasks).items() if isinstance(value, str)
        }
        parts = [config, shown, list(islice(task.eval_docs, options.limit)), list(shots or ()), self.code]
        return cache.digest(
            json.dumps(parts, default=lambda value: getattr(value, "__qualname__", type(value).__name__))
        )


def load_tasks(request: Request) -> Tasks:
    options = request.recipe.evaluation
    folder = absolute(request.task_dir) if request.task_dir else None
    manager = _manager(options.tasks, folder)
    # Only names are passed on: lm-eval would also take a path to a YAML file, which can run code.
    if unknown := [name for name in options.tasks if name not in manager.all_tasks]:
        raise RequestError(*(_unknown(name, manager.all_tasks) for name in unknown))

    tasks: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    problems = []
    for name in options.tasks:
        try:
            loaded = manager.load([name])
        except Exception as error:  # A task runs its own code, and its data comes from anywhere.
            fix = f"Check the network and the task's files, or leave tasks out with '{_KEY}=[]'."
            problems.append(Problem(_KEY, f"{name} or its data cannot be had: {first_line(error)}.", fix))
            continue
        tasks |= loaded["tasks"]
        groups |= loaded["groups"]
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not request.trust_remote_code:
            problems.append(Problem(_KEY, f"{name} runs code that the model writes.", "Add trust_remote_code=true."))
        # As in lm-eval's own command, a task that says 0 shots keeps them.
        if task.config.num_fewshot is None or (options.num_fewshot is not None and task.config.num_fewshot != 0):
            task.set_config("num_fewshot", options.num_fewshot or 0)
    if problems:
        raise RequestError(*problems)
    return Tasks(tasks, _pools(groups), cache.digest(cache.task_digests(folder) if folder else []))


def _manager(names: tuple[str, ...], folder: Path | None) -> Any:
    """Indexing lm-eval's own tasks takes ten seconds, so it is left out when the user's folder is enough."""
    if folder:
        own = TaskManager(include_path=str(folder), include_defaults=False)
        if set(names) <= set(own.all_subtasks):
            return own
    return TaskManager(include_path=folder and str(folder))


def _unknown(name: str, known: list[str]) -> Problem:
    hint = "".join(f"Did you mean {close}? " for close in nearest(name, known, cutoff=0.7))
    return Problem(_KEY, f"There is no task '{name}'.", f"{hint}For a task of your own, add task_dir=FOLDER.")


def _pools(groups: dict[str, Any]) -> dict[str, list[str]]:
    members = {
        name: [task.task_name for task in group.get_all_tasks()]
        for name, group in groups.items()
        if group.has_aggregation and all(entry.weight_by_size for entry in group.aggregate_metric_list)
    }
    inner = {child.name for name in members for child in groups[name].get_all_groups()}
    return {name: tasks for name, tasks in members.items() if name not in inner}
