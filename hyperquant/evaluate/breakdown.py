"""Breaks fidelity down: by kind of text, by the chat template's tokens, and to the places where it is worst."""

from collections import defaultdict
from typing import Any

import numpy
from numpy.typing import NDArray

from hyperquant.core.result import Disagreement, Fidelity, KindFidelity, NextToken, TemplateShare
from hyperquant.evaluate.fidelity import Comparison, Predictions
from hyperquant.evaluate.intervals import SampleSums, means_of_samples
from hyperquant.text.boilerplate import written_by_template

_DISAGREEMENTS = 5
_TOKENS_OF_CONTEXT = 24
# Two places that end in the same few tokens would show the same thing twice.
_TOKENS_THAT_TELL_PLACES_APART = 4


def broken_down(comparison: Comparison, text: str, kinds: list[str], tokenizer: Any) -> Fidelity:
    """Returns the whole fidelity on the text called `text`. `kinds` has each sample's kind, or is empty."""
    flags = []
    for of_sample in written_by_template(comparison.samples, tokenizer):
        flags += of_sample[1:]
    in_template = numpy.array(flags)
    [interval] = means_of_samples([_sums(comparison, comparison.spans())])
    details = {
        "samples": len(comparison.samples),
        "kl_interval": interval,
        "kinds": _by_kind(comparison, kinds),
        "template": _template_share(comparison, in_template),
        "disagreements": _disagreements(comparison, kinds, in_template, tokenizer),
    }
    return comparison.overall(text).model_copy(update=details)


def _sums(comparison: Comparison, spans: list[slice]) -> SampleSums:
    totals = [comparison.kl[span].sum() for span in spans]
    return SampleSums(numpy.array(totals), numpy.array([span.stop - span.start for span in spans]))


def _by_kind(comparison: Comparison, kinds: list[str]) -> tuple[KindFidelity, ...]:
    if not kinds:
        return ()
    spans_by_kind = defaultdict(list)
    for kind, span in zip(kinds, comparison.spans(), strict=True):
        spans_by_kind[kind].append(span)
    all_sums = [_sums(comparison, spans) for spans in spans_by_kind.values()]

    rows = []
    agrees = comparison.agrees
    for (kind, spans), sums, interval in zip(spans_by_kind.items(), all_sums, means_of_samples(all_sums), strict=True):
        tokens = int(sums.tokens.sum())
        top1 = sum(int(agrees[span].sum()) for span in spans) / tokens
        kl = max(sums.mean, 0)
        rows.append(KindFidelity(kind=kind, samples=len(spans), tokens=tokens, kl=kl, kl_interval=interval, top1=top1))
    return tuple(rows)


def _template_share(comparison: Comparison, in_template: NDArray[numpy.bool_]) -> TemplateShare | None:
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
    comparison: Comparison, kinds: list[str], in_template: NDArray[numpy.bool_], tokenizer: Any
) -> tuple[Disagreement, ...]:
    """The worst place of each of the worst samples, outside the template's own words."""
    kl = numpy.where(in_template, 0, comparison.kl)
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
            kind=kinds[number] if kinds else None,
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
