"""Tells by their log-probabilities whether running servers hold a source and its export.

One server is judged closely, by limits whose measurements are in docs/serving.md. Two that are to be scored are refused
only for a gross mistake, so that a kernel which rounds otherwise can still be measured.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.core.measurements import ServerCheck, ServerFigures
from hyperquant.formats.exporter import ModelPair, Step
from hyperquant.planning.adapters import require_merged_server
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.serve.server import Server, describe_server, prompt_logprobs
from hyperquant.text.general import probe
from hyperquant.text.graded import after_the_first, graded_tokens
from hyperquant.text.tokens import Sample

_SAMPLES = 16
_TOKENS_IN_A_SAMPLE = 256
_MOST_TIMES_THE_NOISE = 1.5
_LEAST_SHARE_OF_THE_TWINS = 0.7
_LEAST_SHARE_OF_THE_DISTANCE = 0.85
_LEAST_LOGPROB = -9999.0
"""vLLM sends this for a probability of zero."""

_TOKENS_FOR_TWO_SERVERS = 128
# Two servers of one model differ by their kernels' noise, which is far below what quantizing changes.
_LEAST_SHARE_OF_THE_EFFECT = 0.25
_MOST_NOISE = 0.25
"""In nats a token, for an engine's kernels against ours."""


def check_server(models: ModelPair, export: Path) -> ServerCheck:
    """Returns whether the server of the request's export_url computes the export, within the noise of kernels.

    Rounding activations turns a change in the last bit into a large one, so that noise is measured for each export.
    """
    context = models.context
    server = describe_server(str(models.plan.request.export_url))
    samples = _probe(server, context.tokenizer, _SAMPLES, _TOKENS_IN_A_SAMPLE)
    with context.progress.stage("Checking the server", 3 * len(models.plan.anatomy.blocks), "fidelity") as step:
        served = served_logprobs(server, samples, context.tokenizer)
        expected = None if served is None else expected_logprobs(models, export, samples, step)
    if served is None or expected is None:
        return ServerCheck(holds="unknown")
    return judge_logprobs(served, *expected)


def served_logprobs(server: Server, samples: list[Sample], tokenizer: Any) -> torch.Tensor | None:
    """Returns the server's log-probability of each graded token of the samples, or None if it gives none."""
    logprobs = _served(server, samples)
    return None if logprobs is None else logprobs[after_the_first(graded_tokens(samples, tokenizer))]


def expected_logprobs(models: ModelPair, export: Path, samples: list[Sample], step: Step) -> list[torch.Tensor] | None:
    """Returns the same for the source, the export and its twin, or None if the export's format can have no twin."""
    context = models.context
    with fast_cpu_linear():
        of_twin = models.jittered_logits(export, samples, step)
        if of_twin is None:
            return None
        of_source = models.source_logits(samples, step, context.key_for(samples))
        all_logits = (of_source, models.logits(export, samples, step), of_twin)
        is_graded = after_the_first(graded_tokens(samples, context.tokenizer))
        return [_computed(logits, samples)[is_graded] for logits in all_logits]


def judge_logprobs(server: torch.Tensor, source: torch.Tensor, export: torch.Tensor, twin: torch.Tensor) -> ServerCheck:
    """Judges a server by its log-probabilities of a text's tokens. `twin` has the export's, with other noise.

    The server must be near the export. Where the noise is large, other models are as near, so the server must also
    depart from the source as far as the export does, and in the same way.
    """
    server = server.nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
    noise = _distance(twin, export)
    figures = ServerFigures(
        tokens=len(server),
        server_from_export=_distance(server, export),
        server_from_source=_distance(server, source),
        export_from_source=_distance(export, source),
        noise=noise,
        limit=_MOST_TIMES_THE_NOISE * noise,
        least_from_source=_LEAST_SHARE_OF_THE_DISTANCE * _distance(twin, source),
        error_shown=_share_shown(export - source, server - source),
        least_error_shown=_LEAST_SHARE_OF_THE_TWINS * _share_shown(export - source, twin - source),
    )
    errs_alike = (
        figures.server_from_source >= figures.least_from_source and figures.error_shown >= figures.least_error_shown
    )
    if figures.server_from_export <= figures.limit and errs_alike:
        return ServerCheck(holds="export", figures=figures)
    is_the_source = figures.server_from_source < figures.export_from_source * _LEAST_SHARE_OF_THE_EFFECT
    return ServerCheck(holds="source" if is_the_source else "other", figures=figures)


def _share_shown(error: torch.Tensor, others: torch.Tensor) -> float:
    """The slope of `others` on `error`. Only the sign of each error weighs, so that no few tokens decide it."""
    return float((others * error.sign()).sum() / error.abs().sum().clamp(min=torch.finfo().tiny))


def require_two_models(models: ModelPair, export: Path) -> None:
    """Raises RequestError unless the request's two servers hold the source and the export, as far as they show."""
    request, source = models.plan.request, models.plan.source
    source_server, export_server = (describe_server(str(url)) for url in (request.source_url, request.export_url))
    require_merged_server(source, source_server.model)
    samples = _probe(export_server, models.context.tokenizer, 1, _TOKENS_FOR_TWO_SERVERS)
    at_source_url, at_export_url = _served(source_server, samples), _served(export_server, samples)

    def refusal(message: str) -> RequestError:
        fix = f"Name a server of {export}, and in source_url one of its source."
        return RequestError(Problem("export_url", message, fix))

    # An export is often served under its source's name, so a name counts only where nothing else can tell.
    name = export_server.loaded_from
    name_counts = name != export_server.model or at_source_url is None or at_export_url is None
    if name_counts and source.name in (name, str(absolute(name))):
        raise refusal(f"This server holds {name}, which is the source.")
    if source_server.url == export_server.url:
        raise refusal("It is the server of source_url too.")
    if at_source_url is None or at_export_url is None:
        return

    with models.context.progress.stage("Checking what the servers hold", work="fidelity"), fast_cpu_linear():
        of_source = _computed(models.source_logits(samples, lambda: None), samples)
        of_export = _computed(models.logits(export, samples, lambda: None), samples)
    effect = _distance(of_source, of_export)
    if _distance(at_source_url, at_export_url) < _LEAST_SHARE_OF_THE_EFFECT * effect:
        raise refusal("Both servers predict alike, where the export differs from its source.")
    source_is_off, export_is_off = _distance(at_source_url, of_source), _distance(at_export_url, of_export)
    if _distance(at_export_url, of_source) < source_is_off / 2:
        raise refusal("This server predicts as the source does, and that of source_url does not.")
    if max(source_is_off, export_is_off) > 2 * effect + _MOST_NOISE:
        raise refusal("One of the two servers holds another model than it should.")


def _probe(server: Server, tokenizer: Any, samples: int, most_tokens: int) -> list[Sample]:
    """Samples of the built-in text that fit in the server's context."""
    return probe(tokenizer, samples, min(most_tokens, (server.context or 2 * most_tokens) - 2))


def _served(server: Server, samples: list[Sample]) -> torch.Tensor | None:
    """The log-probability of every token but each sample's first, or None if the server gives none."""
    logprobs = []
    for sample in samples:
        of_sample = prompt_logprobs(server, sample)
        if of_sample is None:
            return None
        logprobs += of_sample
    # A NaN would pass every comparison.
    return torch.tensor(logprobs).nan_to_num(_LEAST_LOGPROB)


def _computed(logits: Iterable[torch.Tensor], samples: list[Sample]) -> torch.Tensor:
    """The log-probability of every token but each sample's first, from a model's logits for each sample."""
    pairs = zip(logits, samples, strict=True)
    return torch.cat([rows.float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu() for rows, ids in pairs])


def _distance(logprobs: torch.Tensor, others: torch.Tensor) -> float:
    return float((logprobs - others).abs().mean())
