"""Compares the export's predictions with the source's, on the same tokens."""

import math
from collections.abc import Iterable

import torch

from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.result import Fidelity
from hyperquant.text.tokens import Sample

_TOKENS_AT_ONCE = 64


def measure_fidelity(
    text: str, samples: list[Sample], source: Iterable[torch.Tensor], export: Iterable[torch.Tensor]
) -> Fidelity:
    totals = torch.zeros(4, dtype=torch.float64)
    for sample, source_logits, export_logits in zip(samples, source, export, strict=True):
        following = torch.tensor(sample[1:], device=source_logits.device)
        pieces = (part.split(_TOKENS_AT_ONCE) for part in (source_logits[:-1], export_logits[:-1], following))
        for piece in zip(*pieces, strict=True):
            totals += _sums(*piece).cpu()
    tokens = sum(len(sample) - 1 for sample in samples)
    kl, top1, source_loss, export_loss = (totals / tokens).tolist()
    if not all(map(math.isfinite, (kl, source_loss, export_loss))):
        which = "export" if math.isfinite(source_loss) else "source"
        raise RunError(Problem("fidelity", f"The {which} gives NaN or infinite logits.", "Do not serve this model."))
    return Fidelity(
        text=text,
        tokens=tokens,
        samples_digest=digest(samples),
        kl=max(kl, 0),
        top1=top1,
        source_perplexity=math.exp(min(source_loss, 700)),
        export_perplexity=math.exp(min(export_loss, 700)),
    )


def _sums(source_logits: torch.Tensor, export_logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    # In BF16 these sums are about 1% off, which is as large as the effect being measured.
    source, export = source_logits.float().log_softmax(-1), export_logits.float().log_softmax(-1)
    return torch.stack(
        [
            (source.exp() * (source - export)).sum(),
            (source.argmax(-1) == export.argmax(-1)).sum(),
            -source.gather(1, following[:, None]).sum(),
            -export.gather(1, following[:, None]).sum(),
        ]
    )
