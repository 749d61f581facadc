"""Compares the export's predictions with the source's, on the same tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray

from hyperquant.core.errors import Problem, RunError
from hyperquant.text.tokens import Sample

_LOGITS_IN_A_CPUS_CACHE = 1 << 18
_TOKENS_AT_ONCE_ON_A_GPU = 64
_MAX_LOSS = 700  # The exponential of much more overflows a float.

Figures = NDArray[numpy.float64]


@dataclass(frozen=True)
class Predictions:
    """One model's predictions, with an entry for each predicted token of all samples."""

    loss: Figures
    """The negative logarithm of the probability that it gave to the text's own token."""
    choice: Figures
    """The id of its first choice."""
    probability: Figures
    """That of its first choice."""

    def perplexity(self, tokens: NDArray[numpy.bool_]) -> float:
        """Returns the perplexity on these tokens."""
        return math.exp(min(self.loss[tokens].mean(), _MAX_LOSS))


@dataclass(frozen=True)
class Comparison:
    """Both models on the same samples. Every token but a sample's first is predicted, and has an entry."""

    samples: list[Sample]
    kl: Figures
    source: Predictions
    export: Predictions

    @property
    def agrees(self) -> NDArray[numpy.bool_]:
        """For each entry, whether the two first choices are the same."""
        return numpy.equal(self.source.choice, self.export.choice)

    def spans(self) -> list[slice]:
        """Returns where each sample's entries lie."""
        spans = []
        start = 0
        for sample in self.samples:
            spans.append(slice(start, start + len(sample) - 1))
            start += len(sample) - 1
        return spans


def compare_logits(samples: list[Sample], source: Iterable[torch.Tensor], export: Iterable[torch.Tensor]) -> Comparison:
    """Compares the logits that `source` and `export` yield for each sample. Raises RunError if any are not finite."""
    by_sample = []
    for sample, source_logits, export_logits in zip(samples, source, export, strict=True):
        # The logits at each position predict the next token, so the last position has no target.
        targets = torch.tensor(sample[1:], device=source_logits.device)
        at_once = _TOKENS_AT_ONCE_ON_A_GPU
        if source_logits.is_cpu:
            at_once = max(1, _LOGITS_IN_A_CPUS_CACHE // source_logits.shape[-1])
        source_chunks = source_logits[:-1].split(at_once)
        export_chunks = export_logits[:-1].split(at_once)
        by_chunk = map(_figures, source_chunks, export_chunks, targets.split(at_once))
        by_sample.append(torch.cat(list(by_chunk), dim=1).cpu())

    figures = torch.cat(by_sample, dim=1).double().numpy()
    comparison = Comparison(samples, figures[0], Predictions(*figures[1:4]), Predictions(*figures[4:]))
    if not numpy.isfinite(comparison.source.loss).all():
        raise _not_finite("source")
    if not numpy.isfinite(figures).all():
        raise _not_finite("export")
    return comparison


def _figures(source_logits: torch.Tensor, export_logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A row for the KL divergence, and then those of each model's predictions."""
    # In BF16 these sums are about 1% off, which is as large as the effect being measured.
    source = source_logits.float().log_softmax(-1)
    export = export_logits.float().log_softmax(-1)
    predictions = []
    for model in (source, export):
        choice = _likeliest(model)
        picked = model.gather(1, torch.stack([targets, choice], dim=1))
        predictions += [-picked[:, 0], choice.float(), picked[:, 1].exp()]
    kl = -export.sub_(source).mul_(source.exp_()).sum(-1)
    return torch.stack([kl, *predictions]).detach()


def _likeliest(log_probabilities: torch.Tensor) -> torch.Tensor:
    # On a CPU, numpy's search is vectorized and torch's is not.
    if log_probabilities.is_cpu:
        return torch.from_numpy(log_probabilities.detach().numpy().argmax(-1))
    return log_probabilities.argmax(-1)


def _not_finite(role: str) -> RunError:
    return RunError(Problem("fidelity", f"The {role} gives NaN or infinite logits.", "Do not serve this model."))
