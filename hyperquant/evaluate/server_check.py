"""Refuses servers that do not hold a source and its export, whose scores would say nothing of the export."""

from pathlib import Path

import torch

from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.formats.exporter import Exporter
from hyperquant.planning.adapters import require_merged_server
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.serve.server import Server, describe_server, prompt_logprobs
from hyperquant.text.general import probe

_TOKENS = 128
# Two servers of one model differ by their kernels' noise, which is far below what quantizing changes.
_LEAST_SHARE_OF_THE_EFFECT = 0.25
_MOST_NOISE = 0.25
"""In nats a token, for an engine's kernels against ours."""


def require_two_models(exporter: Exporter, export: Path) -> None:
    """Raises RequestError unless the request's two servers hold the source and the export, as far as they show."""
    request = exporter.plan.request
    source_server, export_server = (describe_server(str(url)) for url in (request.source_url, request.export_url))
    require_merged_server(exporter.plan.source, source_server.model)
    [sample] = probe(exporter.context.tokenizer, 1, min(_TOKENS, (export_server.context or 2 * _TOKENS) - 2))
    served = [prompt_logprobs(server, sample) for server in (source_server, export_server)]
    gives_logprobs = None not in served

    # An export is often served under its source's name, so a name counts only where nothing else can tell.
    tells_its_folder = export_server.loaded_from != export_server.model
    if _names(export_server, exporter.plan.source.name) and (tells_its_folder or not gives_logprobs):
        raise _refusal(f"This server holds {export_server.loaded_from}, which is the source.", export)
    if source_server.url == export_server.url:
        raise _refusal("It is the server of source_url too.", export)
    if not gives_logprobs:
        return

    with exporter.context.progress.stage("Checking what the servers hold", work="fidelity"), fast_cpu_linear():
        of_source = _logprobs(next(exporter.source_logits([sample], lambda: None)), sample)
        of_export = _logprobs(next(exporter.logits(export, [sample], lambda: None)), sample)
    effect = _distance(of_source, of_export)
    at_source_url, at_export_url = map(torch.tensor, served)
    if _distance(at_source_url, at_export_url) < _LEAST_SHARE_OF_THE_EFFECT * effect:
        raise _refusal("Both servers predict alike, where the export differs from its source.", export)
    source_is_off, export_is_off = _distance(at_source_url, of_source), _distance(at_export_url, of_export)
    if _distance(at_export_url, of_source) < source_is_off / 2:
        raise _refusal("This server predicts as the source does, and that of source_url does not.", export)
    if max(source_is_off, export_is_off) > 2 * effect + _MOST_NOISE:
        raise _refusal("One of the two servers holds another model than it should.", export)


def _distance(logprobs: torch.Tensor, others: torch.Tensor) -> float:
    return float((logprobs - others).abs().mean())


def _names(server: Server, model: str) -> bool:
    return server.loaded_from == model or str(absolute(server.loaded_from)) == model


def _logprobs(logits: torch.Tensor, sample: list[int]) -> torch.Tensor:
    return logits.float().log_softmax(-1)[range(len(sample) - 1), sample[1:]].cpu()


def _refusal(message: str, export: Path) -> RequestError:
    return RequestError(
        Problem("export_url", message, f"Name a server of {export}, and in source_url one of its source.")
    )
