"""Perplexity as quantization papers report it: one long text, tokenized once, in windows of 2,048 tokens."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from hyperquant.config import catalog
from hyperquant.config.schema import TextChoice
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.measurements import Recovery
from hyperquant.evaluate.recovery import Metric, recover
from hyperquant.planning.evaluation import PERPLEXITY_WINDOW
from hyperquant.text.files import RUNNING_TEXT, read_rows
from hyperquant.text.notes import Notes
from hyperquant.text.sources import TextSource
from hyperquant.text.tokens import Sample, without_opening

_KEY = "recipe.evaluation.perplexity"
_TOKENS_AT_ONCE = 128


def read_windows(name: str, tokenizer: Any, limit: int | None) -> list[Sample]:
    """Returns the first `limit` whole windows of token ids, from "wikitext" or from the text file `name`."""
    ids = tokenizer.encode(without_opening(_read_text(name), tokenizer), verbose=False)
    if len(ids) < PERPLEXITY_WINDOW:
        message = f"{name} has {len(ids):,} tokens, fewer than one window."
        raise RequestError(Problem(_KEY, message, "Use a longer text."))
    starts = range(0, len(ids) - PERPLEXITY_WINDOW + 1, PERPLEXITY_WINDOW)
    return [ids[start : start + PERPLEXITY_WINDOW] for start in starts[:limit]]


def _read_text(name: str) -> str:
    if name != "wikitext":
        if Path(name).suffix.lower() not in RUNNING_TEXT:
            raise RequestError(Problem(name, "It is not a running text.", "Name a .txt file."))
        return "".join(read_rows(Path(name), None, Notes()))

    from hyperquant.text.hub import stream_rows

    try:
        rows = list(stream_rows(TextSource("evaluation", name, TextChoice()), catalog.datasets()[name]))
    except RequestError as error:
        raise RequestError(Problem(_KEY, error.problems[0].message, "Name a local .txt file, or null.")) from error
    return "\n\n".join(row["text"] for row in rows)


def window_scores(windows: list[Sample], logits: Iterable[torch.Tensor]) -> list[float]:
    """Takes a model's logits for each window, and returns each window's mean log-likelihood."""
    scores = []
    for window, window_logits in zip(windows, logits, strict=True):
        targets = torch.tensor(window[1:], device=window_logits.device)
        chunks = zip(window_logits[:-1].split(_TOKENS_AT_ONCE), targets.split(_TOKENS_AT_ONCE), strict=True)
        loss = sum(float(cross_entropy(rows.float(), wanted, reduction="sum")) for rows, wanted in chunks)
        scores.append(-loss / len(targets))
    return scores


def perplexity_recovery(name: str, source: list[float], export: list[float]) -> Recovery:
    """Takes both models' window scores on the text `name`, and returns a recovery that the gate does not judge."""

    # `recover` knows lm-eval's aggregations by their names, and this is one of them.
    def perplexity(scores: list[float]) -> float:
        return math.exp(-sum(scores) / len(scores))

    task = "wikitext-2" if name == "wikitext" else Path(name).name
    metric = Metric(task, f"perplexity@{PERPLEXITY_WINDOW}", "none", perplexity, higher_is_better=False)
    return recover(metric, source, export).model_copy(update={"gated": False})
