"""Scores a source and its export on lm-eval's tasks, on the same backend and in batches of the same size."""

import json
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import cache as once
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import lm_eval.evaluator
import numpy
import torch

from hyperquant.config.schema import Evaluation
from hyperquant.core import cache
from hyperquant.core.diagnosis import is_out_of_memory
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.measurements import Recovery
from hyperquant.evaluate.backends import Backend, InProcess, Served
from hyperquant.evaluate.recovery import Metric, recover
from hyperquant.evaluate.runner import Open, Runner
from hyperquant.evaluate.tasks import Tasks
from hyperquant.formats.exporter import ModelPair
from hyperquant.planning.evaluation import is_meant_for_chat
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import free_gpu_memory
from hyperquant.serve.server import Server
from hyperquant.text.tokens import chat_tokens

_LM_EVALS_SEED = 1234
# The source's score and the export's, on one document.
_Pair = tuple[Any, Any]


class Scores(TypedDict):
    """One model's scores on one task, with a digest of the token ids that it was fed."""

    token_digest: str
    samples: list[dict[str, Any]]
    """For each document and filter: `doc_id`, `filter`, `answers`, and `metrics` by name."""


class _BatchTooLarge(Exception):
    """A task's activations did not fit in memory."""


class Scorer:
    """Runs a job's tasks. It raises RequestError at once for what would fail only after the model is quantized."""

    def __init__(self, context: JobContext, tasks: Tasks) -> None:
        self._context = context
        self._tasks = tasks
        self._progress = context.progress
        self._options = context.plan.recipe.evaluation
        self._batch_sizes: dict[str, int] = {}
        self.scores: dict[str, Any] = {}
        """Each sample's scores, for "source" and "export", once `recoveries` has run."""

        if self._options.chat_template and not context.tokenizer.chat_template:
            raise RequestError(Problem("recipe.evaluation.chat_template", "The model has none.", "Set it to false."))
        for name in tasks.tasks:
            if is_meant_for_chat(name) and not self._options_for(name).chat_template:
                self._progress.warn(f"{name} is meant to be run with a chat template, but gets none.")
        self._runner = Runner(context, "recipe.evaluation.tasks")

    def recoveries(self, models: ModelPair, export: Path) -> list[Recovery]:
        """Each metric's recovery, with how it was measured: the groups' first, and then the tasks'."""
        self._runner.run(models, export, self._score_both)
        group_of = {name: group for group, members in self._tasks.pools.items() for name in members}
        of_groups: dict[Metric, list[_Pair]] = defaultdict(list)
        of_tasks = {}
        for name, task in self._tasks.tasks.items():
            paired = _paired(name, self.scores["source"][name], self.scores["export"][name])
            for (metric_name, filter_name), pairs in paired.items():
                aggregate = task.aggregation().get(metric_name, lm_eval.api.metrics.mean)
                higher_is_better = task.higher_is_better().get(metric_name) is not False
                metric = Metric(name, metric_name, filter_name, aggregate, higher_is_better)
                of_tasks[metric] = pairs
                if name in group_of:
                    of_groups[replace(metric, task=group_of[name])] += pairs

        rows = []
        for metric, pairs in (of_groups | of_tasks).items():
            members = self._tasks.pools.get(metric.task, [metric.task])
            method = {
                "group": group_of.get(metric.task),
                # One of dozens of small tasks will always miss by chance, so a group is judged as a whole.
                "gated": metric.task not in group_of,
                "backend": self._runner.backend,
                "chat_template": all(self._options_for(name).chat_template for name in members),
                "batch_size": self._batch_sizes.get(metric.task),
            }
            rows.append(recover(metric, *zip(*pairs, strict=True)).model_copy(update=method))
        return rows

    def _score_both(self, open_model: Open) -> None:
        self.scores = {"source": {}, "export": {}}
        self._batch_sizes = {}
        if self._runner.backend == "transformers":
            self._batch_sizes = dict.fromkeys(self._tasks.tasks, self._runner.batch_size(on_a_cpu=1))
        # Where the export needs a smaller batch, the source is scored again.
        while len(self.scores["source"]) < len(self._tasks.tasks):
            for role in ("source", "export"):
                # The model needs the memory of whatever ran before it.
                free_gpu_memory()
                self._score_missing(role, open_model)
        free_gpu_memory()

    def _score_missing(self, role: str, open_model: Open) -> None:
        with ExitStack() as cleanup:
            # If all of its scores are cached, the model is never loaded.
            model = once(lambda: self._for_lm_eval(open_model(role, cleanup)))
            cleanup.callback(model.cache_clear)
            for name in self._tasks.tasks:
                while name not in self.scores[role]:
                    try:
                        self.scores[role][name] = self._cached_score(role, name, model)
                        continue
                    except _BatchTooLarge:
                        self._halve_batch(role, name)
                    free_gpu_memory()

    def _halve_batch(self, role: str, name: str) -> None:
        """Padding changes a batch's results a little, so scores from the larger batch are dropped."""
        self._batch_sizes[name] //= 2
        self.scores["source"].pop(name, None)
        self.scores["export"].pop(name, None)
        self._progress.warn(
            f"The {role} ran out of memory on {name}, so both models take it in batches of {self._batch_sizes[name]}."
        )

    def _cached_score(self, role: str, name: str, model: Callable[[], Any]) -> Any:
        # What a running server holds can change without our knowing.
        if role == "export" or self._runner.backend == "server":
            return self._score(role, name, model)
        options = self._options_for(name)
        settings: list[Any] = [options.limit, self._runner.settings(), options.batch_size, metadata.version("lm-eval")]
        if options.chat_template:
            # A template may print today's date.
            chat = [{"role": "user", "content": "Hello"}]
            settings.append(chat_tokens(chat, self._context.tokenizer, date=datetime.now()))
        key = self._context.key_for(self._tasks.key(name, self._options), settings)
        return cache.cached("scores", key, partial(self._score, role, name, model))

    def _score(self, role: str, name: str, model: Callable[[], Any]) -> Any:
        with self._progress.stage(f"Scoring the {role} on {name}", work="whole model"):
            loaded = model()
            self._progress.work = "tasks"
            try:
                return _score_task(loaded, name, self._tasks.tasks[name], self._options_for(name))
            except (RuntimeError, MemoryError) as error:
                if self._batch_sizes.get(name, 1) > 1 and is_out_of_memory(error):
                    raise _BatchTooLarge from error
                raise

    def _for_lm_eval(self, model: Any) -> Backend:
        if not isinstance(model, Server):
            return InProcess(model, tokenizer=self._context.tokenizer)
        plan = self._context.plan
        length = model.context or plan.request.context or plan.fit.context
        return Served(model.url, model.model, length, plan.source, plan.request.trust_remote_code)

    def _options_for(self, name: str) -> Evaluation:
        """The recipe's options, with the template and the batch settled for this task."""
        has_template = self._options.chat_template
        if has_template is None:
            has_template = is_meant_for_chat(name) and bool(self._context.tokenizer.chat_template)
        settled = {"chat_template": has_template, "batch_size": self._batch_sizes.get(name)}
        return self._options.model_copy(update=settled)


def _score_task(model: Backend, name: str, task: Any, options: Evaluation) -> Scores:
    """Runs one task on the model, with the seeds and settings of lm-eval's own command, and returns its scores."""
    random.seed(0)
    numpy.random.seed(_LM_EVALS_SEED)
    torch.manual_seed(_LM_EVALS_SEED)
    task.set_fewshot_seed(_LM_EVALS_SEED)
    model.start_task(options)
    results = lm_eval.evaluator.evaluate(
        model,
        {"tasks": {name: task}},
        limit=options.limit,
        bootstrap_iters=0,
        apply_chat_template=bool(options.chat_template),
        fewshot_as_multiturn=bool(options.chat_template),
        confirm_run_unsafe_code=True,
    )
    samples = []
    for row in results["samples"][name]:
        metrics = {metric: row[metric] for metric in row["metrics"]}
        samples.append(
            {"doc_id": row["doc_id"], "filter": row["filter"], "answers": row["filtered_resps"], "metrics": metrics}
        )
    # A trip through JSON makes fresh scores the same as those that the cache gives back.
    samples = json.loads(json.dumps(samples, default=_for_json))
    return {"token_digest": model.fed_digest(), "samples": samples}


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _paired(name: str, source: Scores, export: Scores) -> dict[tuple[str, str], list[_Pair]]:
    """Returns both models' scores on each document of a task, by metric and filter."""
    if source["token_digest"] != export["token_digest"]:
        message = "The two models were not fed the same token ids, so their scores cannot be compared."
        raise RunError(Problem(name, message, "Make the task's prompts the same on every run."))
    # A task with several filters, such as GSM8K, has several rows for each document.
    export_metrics = {(row["doc_id"], row["filter"]): row["metrics"] for row in export["samples"]}
    pairs = defaultdict(list)
    for row in source["samples"]:
        for metric, source_score in row["metrics"].items():
            export_score = export_metrics[row["doc_id"], row["filter"]][metric]
            pairs[metric, row["filter"]].append((source_score, export_score))
    return pairs
