"""Compares the export's predictions with the source's, and grades them: in all, by part, and where worst.

Their traces show whether attention sinks still form, and whether routers choose the same experts.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.measurements import (
    Disagreement,
    DraftAgreement,
    Fidelity,
    KindFidelity,
    NextToken,
    PositionFidelity,
    Rerouted,
    Sinks,
    TemplateShare,
    WorstSample,
)
from hyperquant.evaluate.intervals import SampleSums, means_of_samples
from hyperquant.evaluate.recovery import perplexity_of
from hyperquant.runtime.trace import Trace
from hyperquant.text.graded import after_the_first, graded_tokens, written_by_template
from hyperquant.text.tokens import Sample, Text

_LOGITS_IN_A_CPUS_CACHE = 1 << 18
_TOKENS_AT_ONCE_ON_A_GPU = 64
_NO_TARGET = -1
_LEAST_TOKENS_IN_A_MEAN = 16
_FIRST_POSITIONS = 256
_DISAGREEMENTS = 5
_TOKENS_OF_CONTEXT = 24
# Two places that end in the same few tokens would show the same thing twice.
_TOKENS_THAT_TELL_PLACES_APART = 4
# A first token is a sink if some block makes its state this many times as large as a usual token's.
_LEAST_SIZE_OF_A_SINK = 10
_LEAST_SHARE_KEPT = 0.5

Figures = NDArray[numpy.float64]
Mask = NDArray[numpy.bool_]
"""For each entry of a comparison, whether it is meant."""


@dataclass(frozen=True)
class Predictions:
    """One model's predictions, with an entry for each predicted token of all samples."""

    loss: Figures
    """The negative logarithm of the probability that it gave to the text's own token."""
    choice: Figures
    """The id of its first choice."""
    probability: Figures
    """That of its first choice."""

    def next_token(self, entry: int, tokenizer: Any) -> NextToken:
        """Returns its first choice at one entry."""
        return NextToken(token=tokenizer.decode([int(self.choice[entry])]), probability=self.probability[entry])


@dataclass(frozen=True)
class Comparison:
    """Both models on the same samples. Every token but a sample's first is predicted, and has an entry."""

    samples: list[Sample]
    kl: Figures
    source: Predictions
    export: Predictions
    drafts: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None
    """For the source and the export, what the draft head chooses after each entry's token."""

    @cached_property
    def spans(self) -> list[slice]:
        """Where each sample's entries lie."""
        ends = accumulate((len(sample) - 1 for sample in self.samples), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @cached_property
    def positions(self) -> NDArray[numpy.int64]:
        """For each entry, how many tokens of its sample come before it."""
        return numpy.concatenate([numpy.arange(1, len(sample)) for sample in self.samples])

    def mean_kl(self, tokens: Mask) -> float:
        """Returns the KL divergence on these tokens, which rounding could otherwise leave just below zero."""
        return max(float(self.kl[tokens].mean()), 0)

    def kl_by_sample(self, tokens: Mask) -> list[Figures]:
        """Returns for each sample the KL divergence at each of these tokens that it has."""
        return [self.kl[span][tokens[span]] for span in self.spans]


def compare_logits(samples: list[Sample], source: Iterable[torch.Tensor], export: Iterable[torch.Tensor]) -> Comparison:
    """Compares the logits that `source` and `export` yield for the samples. Raises RunError if any are not finite.

    A long sample's logits may come in several runs of positions, which must be the same for both models.
    """
    # The logits at each position predict the next token, so a sample's last position has no target.
    next_tokens = torch.tensor([token for sample in samples for token in (*sample[1:], _NO_TARGET)])
    by_run = []
    done = 0
    for source_logits, export_logits in zip(source, export, strict=True):
        targets = next_tokens[done : done + len(source_logits)].clamp(min=0).to(source_logits.device)
        done += len(source_logits)
        at_once = _TOKENS_AT_ONCE_ON_A_GPU
        if source_logits.is_cpu:
            at_once = max(1, _LOGITS_IN_A_CPUS_CACHE // source_logits.shape[-1])
        by_chunk = map(_figures, source_logits.split(at_once), export_logits.split(at_once), targets.split(at_once))
        by_run.append(torch.cat(list(by_chunk), dim=1).cpu())

    figures = torch.cat(by_run, dim=1)[:, next_tokens != _NO_TARGET].double().numpy()
    comparison = Comparison(samples, figures[0], Predictions(*figures[1:4]), Predictions(*figures[4:]))
    if not numpy.isfinite(figures).all():
        role = "export" if numpy.isfinite(comparison.source.loss).all() else "source"
        raise RunError(Problem("fidelity", f"The {role} gives NaN or infinite logits.", "Do not serve this model."))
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


def graded(comparison: Comparison, name: str, text: Text, tokenizer: Any) -> Fidelity:
    """Returns the fidelity on the tokens that a served model predicts, in the text that is called `name`."""
    flags = graded_tokens(comparison.samples, tokenizer)
    counts = numpy.array(after_the_first(flags))
    in_template = numpy.array(after_the_first(written_by_template(comparison.samples, tokenizer)))
    [figures] = _figures_of_parts(comparison, {name: counts}).values()
    return Fidelity(
        **figures,
        text=name,
        samples_digest=digest(comparison.samples if counts.all() else [comparison.samples, flags]),
        source_perplexity=perplexity_of(comparison.source.loss[counts].mean()),
        export_perplexity=perplexity_of(comparison.export.loss[counts].mean()),
        kinds=_by_kind(comparison, text.kinds, counts),
        positions=_by_position(comparison, counts),
        disagreements=_disagreements(comparison, text, counts, tokenizer),
        ungraded_tokens=int((~counts).sum()),
        template=_template_share(comparison, in_template),
        draft=_draft_agreement(comparison, counts & (comparison.positions > 1)),
        worst_sample=_worst_sample(comparison, text, counts),
    )


def _worst_sample(comparison: Comparison, text: Text, counts: Mask) -> WorstSample | None:
    """The mean of a few tokens is high by chance, so only longer samples count. One alone is no worse than the mean."""
    candidates = []
    for place, kl in zip(text.places, comparison.kl_by_sample(counts), strict=True):
        if len(kl) >= _LEAST_TOKENS_IN_A_MEAN:
            candidates.append(WorstSample(sample=place, tokens=len(kl), kl=max(kl.mean(), 0)))
    return max(candidates, key=lambda sample: sample.kl) if len(candidates) > 1 else None


def _draft_agreement(comparison: Comparison, is_drafted: Mask) -> DraftAgreement | None:
    """An entry is drafted from the one before it, so a sample's first has no draft."""
    if comparison.drafts is None or not is_drafted.any():
        return None
    shares = []
    for drafts, model in zip(comparison.drafts, (comparison.source, comparison.export), strict=True):
        drafted = torch.cat(drafts).roll(1).numpy()
        shares.append(float(numpy.mean(drafted[is_drafted] == model.choice[is_drafted])))
    return DraftAgreement(tokens=int(is_drafted.sum()), source=shares[0], export=shares[1])


def _by_kind(comparison: Comparison, kinds: list[str], counts: Mask) -> tuple[KindFidelity, ...]:
    if not kinds:
        return ()
    kind_of = numpy.repeat(kinds, [len(sample) - 1 for sample in comparison.samples])
    parts = {kind: counts & (kind_of == kind) for kind in dict.fromkeys(kind_of[counts].tolist())}
    return tuple(KindFidelity(kind=kind, **figures) for kind, figures in _figures_of_parts(comparison, parts).items())


def _by_position(comparison: Comparison, counts: Mask) -> tuple[PositionFidelity, ...]:
    """Each range of positions is as long as all those before it together. Short samples get none."""
    longest = int(comparison.positions.max())
    if longest <= 2 * _FIRST_POSITIONS:
        return ()
    parts = {}
    first, last = 1, _FIRST_POSITIONS
    while first <= longest:
        inside = counts & (first <= comparison.positions) & (comparison.positions <= last)
        if inside.any():
            parts[first, min(last, longest)] = inside
        first, last = last + 1, 2 * last
    ranges = _figures_of_parts(comparison, parts).items()
    return tuple(PositionFidelity(first=first, last=last, **figures) for (first, last), figures in ranges)


def _figures_of_parts(comparison: Comparison, parts: dict[Any, Mask]) -> dict[Any, dict[str, Any]]:
    """Takes the tokens of each part of a text, and returns the fields of its `PartFidelity`."""
    all_sums = [SampleSums.of(comparison.kl_by_sample(tokens)) for tokens in parts.values()]
    agrees = comparison.source.choice == comparison.export.choice
    figures = {}
    for (key, tokens), sums, interval in zip(parts.items(), all_sums, means_of_samples(all_sums), strict=True):
        means = {"kl": comparison.mean_kl(tokens), "kl_interval": interval, "top1": agrees[tokens].mean()}
        figures[key] = {"samples": len(sums.tokens), "tokens": int(tokens.sum()), **means}
    return figures


def _template_share(comparison: Comparison, in_template: Mask) -> TemplateShare | None:
    if not in_template.any() or in_template.all():
        return None
    return TemplateShare(
        tokens=int(in_template.sum()),
        kl=comparison.mean_kl(in_template),
        kl_elsewhere=comparison.mean_kl(~in_template),
        source_perplexity_elsewhere=perplexity_of(comparison.source.loss[~in_template].mean()),
        export_perplexity_elsewhere=perplexity_of(comparison.export.loss[~in_template].mean()),
    )


def _disagreements(comparison: Comparison, text: Text, counts: Mask, tokenizer: Any) -> tuple[Disagreement, ...]:
    """The worst graded place of each of the worst samples."""
    kl = numpy.where(counts, comparison.kl, 0)
    worst = [span.start + int(kl[span].argmax()) for span in comparison.spans]
    places: dict[tuple[int, ...], Disagreement] = {}
    ranked = sorted(((kl[entry], entry, number) for number, entry in enumerate(worst)), reverse=True)
    for divergence, entry, number in ranked:
        if divergence <= 0 or len(places) == _DISAGREEMENTS:
            break
        before = comparison.samples[number][: comparison.positions[entry]]
        context = tokenizer.decode(before[-_TOKENS_OF_CONTEXT:])
        place = Disagreement(
            kind=text.kinds[number] if text.kinds else None,
            sample=text.places[number],
            position=len(before),
            context=f"…{context}" if len(before) > _TOKENS_OF_CONTEXT else context,
            kl=divergence,
            source=comparison.source.next_token(entry, tokenizer),
            export=comparison.export.next_token(entry, tokenizer),
        )
        places.setdefault(tuple(before[-_TOKENS_THAT_TELL_PLACES_APART:]), place)
    return tuple(places.values())


def sinks(source: Trace, export: Trace, usual_openers: list[int]) -> Sinks:
    """Counts the different first tokens that are sinks in the source, and those that are none in the export."""
    in_source, in_export = (torch.stack(trace.first_sizes).amax(0).tolist() for trace in (source, export))
    formed, lost = set(), set()
    for token, size, exported_size in zip(source.first_tokens, in_source, in_export, strict=True):
        if size >= _LEAST_SIZE_OF_A_SINK:
            formed.add(token)
            # A state that has overflowed is no sink either.
            if not _LEAST_SHARE_KEPT * size <= exported_size < numpy.inf:
                lost.add(token)
    return Sinks(
        tried=len(set(source.first_tokens)),
        formed=len(formed),
        lost=len(lost),
        lost_in_most_prompts=not lost.isdisjoint(usual_openers),
    )


def rerouted(source: Trace, export: Trace) -> tuple[Rerouted, ...]:
    """For each block with experts, the share of the source's choices of an expert that the export does not make."""
    blocks = []
    for block, chosen in source.routing.items():
        is_kept = (chosen[:, :, None] == export.routing[block][:, None, :]).any(-1)
        blocks.append(Rerouted(block=block, share=int((~is_kept).sum()) / max(is_kept.numel(), 1)))
    return tuple(blocks)
