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
from hyperquant.core.result import Recovery
from hyperquant.evaluate.recovery import Metric, recover
from hyperquant.text.files import read_lines
from hyperquant.text.sources import TextSource
from hyperquant.text.tokens import Sample

WINDOW = 2048
_KEY = "recipe.evaluation.perplexity"


def read_windows(name: str, tokenizer: Any, limit: int | None) -> list[Sample]:
    if name == "wikitext":
        from hyperquant.text.hub import stream_rows

        try:
            rows = list(stream_rows(TextSource("evaluation", name, TextChoice()), catalog.datasets()[name]))
        except RequestError as error:
            raise RequestError(Problem(_KEY, error.problems[0].message, "Name a local .txt file, or null.")) from error
        text = "\n\n".join(row["text"] for row in rows)
    else:
        text = "".join(read_lines(Path(name)))
    ids = tokenizer.encode(text, verbose=False)
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]
    if not windows:
        raise RequestError(
            Problem(_KEY, f"{name} has {len(ids):,} tokens, fewer than one window.", "Use a longer text.")
        )
    return windows[:limit]


def window_scores(windows: list[Sample], logits: Iterable[torch.Tensor]) -> list[float]:
    """Each window's mean log-likelihood."""
    scores = []
    for window, predicted in zip(windows, logits, strict=True):
        pieces = zip(
            predicted[:-1].split(128), torch.tensor(window[1:], device=predicted.device).split(128), strict=True
        )
        loss = sum(float(cross_entropy(piece.float(), following, reduction="sum")) for piece, following in pieces)
        scores.append(-loss / (len(window) - 1))
    return scores


def perplexity_recovery(name: str, source: list[float], export: list[float]) -> Recovery:
    def perplexity(scores: list[float]) -> float:
        return math.exp(-sum(scores) / len(scores))

    task = "wikitext-2" if name == "wikitext" else Path(name).name
    row = recover(Metric(task, f"perplexity@{WINDOW}", "none", perplexity, higher_is_better=False), source, export)
    return row.model_copy(update={"gated": False})
