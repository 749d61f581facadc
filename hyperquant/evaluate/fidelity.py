"""Compares the export's predictions with the source's, on the same tokens."""

import math
from collections.abc import Iterable

import torch

from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.result import Fidelity
from hyperquant.text.tokens import Sample

_LOGITS_IN_A_CPUS_CACHE = 1 << 18
_TOKENS_AT_ONCE_ON_A_GPU = 64
_MAX_LOSS = 700  # The exponential of much more overflows a float.


def measure_fidelity(
    text: str, samples: list[Sample], source: Iterable[torch.Tensor], export: Iterable[torch.Tensor]
) -> Fidelity:
    """Returns the KL divergence, the top-1 agreement and both perplexities, over all tokens of the samples.

    `source` and `export` yield each sample's logits, and `text` names where the samples came from. Raises RunError
    if either model's logits are not finite.
    """
    totals = torch.zeros(4, dtype=torch.float64)
    for sample, source_logits, export_logits in zip(samples, source, export, strict=True):
        # The logits at each position predict the next token, so the last position has no target.
        targets = torch.tensor(sample[1:], device=source_logits.device)
        at_once = _TOKENS_AT_ONCE_ON_A_GPU
        if source_logits.is_cpu:
            at_once = max(1, _LOGITS_IN_A_CPUS_CACHE // source_logits.shape[-1])
        source_chunks = source_logits[:-1].split(at_once)
        export_chunks = export_logits[:-1].split(at_once)
        target_chunks = targets.split(at_once)
        for source_chunk, export_chunk, target_chunk in zip(source_chunks, export_chunks, target_chunks, strict=True):
            totals += _sums(source_chunk, export_chunk, target_chunk).cpu()

    tokens = sum(len(sample) - 1 for sample in samples)
    kl, top1, source_loss, export_loss = (totals / tokens).tolist()
    if not math.isfinite(source_loss):
        raise _not_finite("source")
    if not math.isfinite(export_loss) or not math.isfinite(kl):
        raise _not_finite("export")
    return Fidelity(
        text=text,
        tokens=tokens,
        samples_digest=digest(samples),
        kl=max(kl, 0),
        top1=top1,
        source_perplexity=math.exp(min(source_loss, _MAX_LOSS)),
        export_perplexity=math.exp(min(export_loss, _MAX_LOSS)),
    )


def _sums(source_logits: torch.Tensor, export_logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # In BF16 these sums are about 1% off, which is as large as the effect being measured.
    source = source_logits.float().log_softmax(-1)
    export = export_logits.float().log_softmax(-1)
    agreements = (_likeliest(source) == _likeliest(export)).sum()
    source_loss = -source.gather(1, targets[:, None]).sum()
    export_loss = -export.gather(1, targets[:, None]).sum()
    kl = -export.sub_(source).mul_(source.exp_()).sum()
    return torch.stack([kl, agreements, source_loss, export_loss])


def _likeliest(log_probabilities: torch.Tensor) -> torch.Tensor:
    # On a CPU, numpy's search is vectorized and torch's is not.
    if log_probabilities.is_cpu:
        return torch.from_numpy(log_probabilities.detach().numpy().argmax(-1))
    return log_probabilities.argmax(-1)


def _not_finite(role: str) -> RunError:
    return RunError(Problem("fidelity", f"The {role} gives NaN or infinite logits.", "Do not serve this model."))
