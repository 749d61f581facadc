"""Scores a model on lm-eval's tasks, and pairs two models' scores."""

import json
import random
from collections import defaultdict
from typing import Any, TypedDict

import lm_eval.evaluator
import numpy
import torch

from hyperquant.config.schema import Evaluation
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.result import Recovery
from hyperquant.evaluate.backends import RecordsTokens
from hyperquant.evaluate.recovery import Metric, recover
from hyperquant.evaluate.tasks import Tasks

_LM_EVALS_SEED = 1234


class Scores(TypedDict):
    token_digest: str
    samples: list[dict[str, Any]]
    """For each document and filter: `doc_id`, `filter`, `answers`, and `metrics` by name."""


def score_task(model: RecordsTokens, name: str, task: Any, options: Evaluation) -> Scores:
    """With the seeds and settings of lm-eval's own command."""
    random.seed(0)
    numpy.random.seed(_LM_EVALS_SEED)
    torch.manual_seed(_LM_EVALS_SEED)
    task.set_fewshot_seed(_LM_EVALS_SEED)
    model.start_task()
    results = lm_eval.evaluator.evaluate(
        model,
        {"tasks": {name: task}},
        limit=options.limit,
        bootstrap_iters=0,
        apply_chat_template=options.chat_template,
        fewshot_as_multiturn=options.chat_template,
        confirm_run_unsafe_code=True,
    )
    samples = [
        {
            "doc_id": row["doc_id"],
            "filter": row["filter"],
            "answers": row["filtered_resps"],
            "metrics": {metric: row[metric] for metric in row["metrics"]},
        }
        for row in results["samples"][name]
    ]
    # As the cache gives them back.
    plain = json.loads(
        json.dumps(samples, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )
    return {"token_digest": model.fed_digest(), "samples": plain}


def recoveries(tasks: Tasks, source: dict[str, Scores], export: dict[str, Scores]) -> list[Recovery]:
    pool_of = {task: pool for pool, members in tasks.pools.items() for task in members}
    rows = []
    pooled: dict[Metric, list[tuple[Any, Any]]] = defaultdict(list)
    for name, task in tasks.tasks.items():
        for (metric_name, filter_name), pairs in _paired(name, source[name], export[name]).items():
            aggregate = task.aggregation().get(metric_name, lm_eval.api.metrics.mean)
            direction = task.higher_is_better().get(metric_name) is not False
            row = recover(Metric(name, metric_name, filter_name, aggregate, direction), *zip(*pairs, strict=True))
            # One of dozens of small tasks will always miss by chance, so a group is judged as a whole.
            if name in pool_of:
                pooled[Metric(pool_of[name], metric_name, filter_name, aggregate, direction)] += pairs
                row = row.model_copy(update={"group": pool_of[name], "gated": False})
            rows.append(row)
    return [recover(metric, *zip(*pairs, strict=True)) for metric, pairs in pooled.items()] + rows


def _paired(name: str, source: Scores, export: Scores) -> dict[tuple[str, str], list[tuple[Any, Any]]]:
    if source["token_digest"] != export["token_digest"]:
        message = "The two models were not fed the same token ids, so their scores cannot be compared."
        raise RunError(Problem(name, message, "Make the task's prompts the same on every run."))
    # A task with several filters, such as GSM8K, has several rows for each document.
    theirs = {(row["doc_id"], row["filter"]): row["metrics"] for row in export["samples"]}
    pairs = defaultdict(list)
    for row in source["samples"]:
        for metric, value in row["metrics"].items():
            pairs[metric, row["filter"]].append((value, theirs[row["doc_id"], row["filter"]][metric]))
    return pairs
