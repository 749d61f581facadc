"""Finds lm-eval's tasks, fetches their data and checks their rows, before anything is quantized.

lm-eval is given the data files beside a task's YAML, since by itself it looks only in the working folder.
"""

import csv
import glob
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import jinja2
from jinja2 import nodes
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from hyperquant.config.schema import Evaluation, Request
from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, did_you_mean, first_line
from hyperquant.core.locations import absolute, writable
from hyperquant.core.spelling import nearest
from hyperquant.planning.own_tasks import folders_of, task_digests, with_full_paths
from hyperquant.text.files import json_lines

_KEY = "recipe.evaluation.tasks"
_MOST_ROWS_NAMED = 10
_FIX = "Correct the row, or remove it."
_PARTS = ("doc_to_text", "doc_to_target", "doc_to_choice", "description")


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
        fewshot = vars(task.config.fewshot_config) if task.config.fewshot_config else {}
        fewshot_texts = {key: value for key, value in fewshot.items() if isinstance(value, str)}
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
    fix = "For a task of your own, add task_dir=FOLDER."
    if folder:
        fix = f"A task of your own needs a file in {folder} that ends in .yaml, is valid YAML, and says `task: NAME`."
    problems = []
    for name in names:
        if name not in known:
            similar = nearest(name, known)
            hint = f"{did_you_mean(similar)} " if similar else ""
            problems.append(Problem(_KEY, f"There is no task '{name}'.", hint + fix))
    if problems:
        raise RequestError(*problems)


def _pools(groups: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the tasks of each outermost group whose score is the mean over all of its samples."""
    pools = {}
    subgroups = set()
    for name, group in groups.items():
        if group.has_aggregation and all(metric.weight_by_size for metric in group.aggregate_metric_list):
            pools[name] = [task.task_name for task in group.get_all_tasks()]
            subgroups |= {subgroup.name for subgroup in group.get_all_groups()}
    return {name: members for name, members in pools.items() if name not in subgroups}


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


def require_readable_files(config: dict[str, Any]) -> None:
    """Raises RequestError if one of the local JSON files in a task's config is malformed, or any has no rows."""
    for file in _files_in((config.get("dataset_kwargs") or {}).get("data_files")):
        if not _numbers_of_rows(file):
            raise RequestError(Problem(str(file), "This data file of a task has no rows.", "Add some."))


def row_problems(task: Any) -> Iterator[Problem]:
    """Yields a problem for each row that would fail, or be fed or scored wrongly, once the model is made."""
    config = task.config
    templates = [part for part in (getattr(config, name) for name in _PARTS) if isinstance(part, str)]
    required = {column for template in templates for column in _columns_printed(template)}
    for index, row in enumerate(task.eval_docs):
        empty = sorted(column for column in required if column in row and row[column] is None)
        try:
            fault = f"Its {empty[0]} is null or missing." if empty else _wrong_answer(task, row)
        except Exception as error:  # A template is a program, and may raise anything.
            fault = f"The task's templates fail on it: {first_line(error)}."
        if fault:
            yield Problem(_place_of(task, index), fault, _FIX)


def _columns_printed(template: str) -> set[str]:
    """A template is a column's name, or Jinja. A column that it tests first, or gives a default, may be null."""
    if "{" not in template:
        return {template}
    tree = jinja2.Environment().parse(template)
    conditions = [node.test for node in tree.find_all((nodes.If, nodes.CondExpr))]  # type: ignore[attr-defined]
    conditions += [*tree.find_all(nodes.Or), *(node for node in tree.find_all(nodes.Filter) if node.name == "default")]
    tested = {name.name for condition in conditions for name in nodes.Output([condition]).find_all(nodes.Name)}
    return {name.name for name in tree.find_all(nodes.Name)} - tested


def _wrong_answer(task: Any, row: dict[str, Any]) -> str | None:
    text, target = task.doc_to_text(row), task.doc_to_target(row)
    if task.config.output_type != "multiple_choice":
        return None
    choices = task.doc_to_choice(row)
    if None in choices:
        return "One of its choices is null."
    answer = text if task.multiple_input else target
    for one in answer if isinstance(answer, list) else [answer]:
        if one not in choices and one not in range(len(choices)):
            return f"Its answer is none of its {len(choices)} choices, nor the number of one, counted from 0."
    return None


def _place_of(task: Any, index: int) -> str:
    """The file and the row of a task's document, or else its number, where code has changed the rows."""
    config = task.config
    files = (config.dataset_kwargs or {}).get("data_files")
    if isinstance(files, dict):
        files = files.get(config.test_split or config.validation_split)
    places = [f"{file}, row {number}" for file in _files_in(files) for number in _numbers_of_rows(file)]
    if len(places) == len(task.eval_docs):
        return places[index]
    return f"{config.task}, row {index + 1}"


def _files_in(patterns: Any) -> list[Path]:
    if isinstance(patterns, dict):
        patterns = list(patterns.values())
    if isinstance(patterns, list):
        return [file for pattern in patterns for file in _files_in(pattern)]
    matches = glob.glob(patterns, recursive=True) if isinstance(patterns, str) else ()  # noqa: PTH207 (it is absolute)
    return [Path(match) for match in sorted(matches) if re.search(r"\.(jsonl?|csv|tsv)$", match)]


def _numbers_of_rows(file: Path) -> list[int]:
    """In a file with one value on each line, they are the lines' numbers."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        if file.suffix in (".csv", ".tsv"):
            return list(range(1, sum(1 for row in csv.reader(lines) if row)))
        with suppress(ValueError):
            whole = json.load(lines)
            return list(range(1, len(whole) + 1)) if isinstance(whole, list) else [1]
        lines.seek(0)
        return [number for number, row in enumerate(json_lines(lines, file), start=1) if row is not None]
