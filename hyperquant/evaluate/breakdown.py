"""Grades a comparison: as a whole, by kind of text, and at the places where it is worst."""

from collections import defaultdict
from typing import Any

import numpy
from numpy.typing import NDArray

from hyperquant.core.cache import digest
from hyperquant.core.result import Disagreement, Fidelity, KindFidelity, NextToken, TemplateShare
from hyperquant.evaluate.fidelity import Comparison, Predictions
from hyperquant.evaluate.intervals import SampleSums, means_of_samples
from hyperquant.text.graded import graded_tokens, written_by_template
from hyperquant.text.tokens import Text

_DISAGREEMENTS = 5
_TOKENS_OF_CONTEXT = 24
# Two places that end in the same few tokens would show the same thing twice.
_TOKENS_THAT_TELL_PLACES_APART = 4

Entries = NDArray[numpy.int64]
"""Where one sample's graded tokens lie in a comparison."""


def graded(comparison: Comparison, name: str, text: Text, tokenizer: Any) -> Fidelity:
    """Returns the fidelity on the tokens that a served model predicts, in the text that is called `name`."""
    flags = graded_tokens(comparison.samples, tokenizer)
    counts = numpy.array([flag for of_sample in flags for flag in of_sample[1:]])
    entries = [numpy.arange(span.start, span.stop)[counts[span]] for span in comparison.spans()]
    [interval] = means_of_samples([_sums(comparison, entries)])
    return Fidelity(
        text=name,
        tokens=int(counts.sum()),
        samples_digest=digest(comparison.samples if counts.all() else [comparison.samples, flags]),
        kl=max(float(comparison.kl[counts].mean()), 0),
        top1=float(comparison.agrees[counts].mean()),
        source_perplexity=comparison.source.perplexity(counts),
        export_perplexity=comparison.export.perplexity(counts),
        samples=sum(len(of_sample) > 0 for of_sample in entries),
        kl_interval=interval,
        kinds=_by_kind(comparison, text.kinds, entries),
        disagreements=_disagreements(comparison, text, counts, tokenizer),
        ungraded_tokens=int((~counts).sum()),
        template=_template_share(comparison, tokenizer),
    )


def _sums(comparison: Comparison, entries: list[Entries]) -> SampleSums:
    entries = [of_sample for of_sample in entries if len(of_sample)]
    totals = [comparison.kl[of_sample].sum() for of_sample in entries]
    return SampleSums(numpy.array(totals), numpy.array(list(map(len, entries))))


def _by_kind(comparison: Comparison, kinds: list[str], entries: list[Entries]) -> tuple[KindFidelity, ...]:
    by_kind = defaultdict(list)
    for kind, of_sample in zip(kinds, entries, strict=False):
        if len(of_sample):
            by_kind[kind].append(of_sample)
    all_sums = [_sums(comparison, of_kind) for of_kind in by_kind.values()]

    rows = []
    for (kind, of_kind), sums, interval in zip(by_kind.items(), all_sums, means_of_samples(all_sums), strict=True):
        together = numpy.concatenate(of_kind)
        figures = {"kl": max(sums.mean, 0), "kl_interval": interval, "top1": comparison.agrees[together].mean()}
        rows.append(KindFidelity(kind=kind, samples=len(of_kind), tokens=len(together), **figures))
    return tuple(rows)


def _template_share(comparison: Comparison, tokenizer: Any) -> TemplateShare | None:
    flags = written_by_template(comparison.samples, tokenizer)
    in_template = numpy.array([flag for of_sample in flags for flag in of_sample[1:]])
    if not in_template.any() or in_template.all():
        return None
    others = ~in_template
    return TemplateShare(
        tokens=int(in_template.sum()),
        kl=max(float(comparison.kl[in_template].mean()), 0),
        kl_elsewhere=max(float(comparison.kl[others].mean()), 0),
        source_perplexity_elsewhere=comparison.source.perplexity(others),
        export_perplexity_elsewhere=comparison.export.perplexity(others),
    )


def _disagreements(
    comparison: Comparison, text: Text, counts: NDArray[numpy.bool_], tokenizer: Any
) -> tuple[Disagreement, ...]:
    """The worst graded place of each of the worst samples."""
    kl = numpy.where(counts, comparison.kl, 0)
    worst = []
    for number, span in enumerate(comparison.spans()):
        position = int(kl[span].argmax())
        worst.append((float(kl[span][position]), number, position, span.start + position))

    places: dict[tuple[int, ...], Disagreement] = {}
    for divergence, number, position, entry in sorted(worst, reverse=True):
        if divergence <= 0 or len(places) == _DISAGREEMENTS:
            break
        before = comparison.samples[number][: position + 1]
        context = tokenizer.decode(before[-_TOKENS_OF_CONTEXT:])
        if len(before) > _TOKENS_OF_CONTEXT:
            context = f"…{context}"
        place = Disagreement(
            kind=text.kinds[number] if text.kinds else None,
            sample=text.places[number],
            position=len(before),
            context=context,
            kl=divergence,
            source=_next_token(comparison.source, entry, tokenizer),
            export=_next_token(comparison.export, entry, tokenizer),
        )
        places.setdefault(tuple(before[-_TOKENS_THAT_TELL_PLACES_APART:]), place)
    return tuple(places.values())


def _next_token(predictions: Predictions, entry: int, tokenizer: Any) -> NextToken:
    token = tokenizer.decode([int(predictions.choice[entry])])
    return NextToken(token=token, probability=float(predictions.probability[entry]))
