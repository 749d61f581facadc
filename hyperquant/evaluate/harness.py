"""Scores a model on lm-eval's tasks, and pairs two models' scores."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from typing import Any, TypedDict

import lm_eval.evaluator
import numpy
import torch

from hyperquant.config.schema import Evaluation
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.measurements import Recovery
from hyperquant.evaluate.backends import RecordsTokens
from hyperquant.evaluate.recovery import Metric, recover
from hyperquant.evaluate.tasks import Tasks

_LM_EVALS_SEED = 1234
# The source's score and the export's, on one document.
_Pair = tuple[Any, Any]


class Scores(TypedDict):
    """One model's scores on one task, with a digest of the token ids that it was fed."""

    token_digest: str
    samples: list[dict[str, Any]]
    """For each document and filter: `doc_id`, `filter`, `answers`, and `metrics` by name."""


def score_task(model: RecordsTokens, name: str, task: Any, options: Evaluation) -> Scores:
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
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def recoveries(tasks: Tasks, source: dict[str, Scores], export: dict[str, Scores]) -> list[Recovery]:
    """Takes both models' scores by task, and returns each metric's recovery: the groups' first, then the tasks'."""
    group_of = {name: group for group, members in tasks.pools.items() for name in members}
    task_rows = []
    group_pairs: dict[Metric, list[_Pair]] = defaultdict(list)
    for name, task in tasks.tasks.items():
        for (metric_name, filter_name), pairs in _paired(name, source[name], export[name]).items():
            aggregate = task.aggregation().get(metric_name, lm_eval.api.metrics.mean)
            higher_is_better = task.higher_is_better().get(metric_name) is not False
            metric = Metric(name, metric_name, filter_name, aggregate, higher_is_better)
            row = recover(metric, *zip(*pairs, strict=True))
            # One of dozens of small tasks will always miss by chance, so a group is judged as a whole.
            if name in group_of:
                group_pairs[replace(metric, task=group_of[name])] += pairs
                row = row.model_copy(update={"group": group_of[name], "gated": False})
            task_rows.append(row)
    return [recover(metric, *zip(*pairs, strict=True)) for metric, pairs in group_pairs.items()] + task_rows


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
