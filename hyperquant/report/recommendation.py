"""Chooses, among runs of one model for one GPU, the run to serve, and says why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from hyperquant.core.result import Result
from hyperquant.core.units import in_bytes
from hyperquant.planning.advice import WEAK_TIERS, fidelity_tier
from hyperquant.report import wording

# Two schemes with the same bits differ by about this much, in their scales.
_SAME_SIZE = 1.02


@dataclass(frozen=True)
class Recommendation:
    """The run to serve for one model and GPU. With no `folder`, `why` says what stands in the way."""

    model: str | None
    gpu: str
    folder: Path | None
    why: str


def least_recovery(result: Result) -> float | None:
    """Returns the lowest recovery, in percent, among the metrics that the gate judges, or None if there is none."""
    percents = [row.recovery_percent for row in result.recovery if row.gated and row.recovery_percent is not None]
    return min(percents, default=None)


def _error_of(result: Result) -> Any:
    """Returns what ranks a run: its KL divergence or, failing that, its least recovery negated, or else None."""
    if result.fidelity.kl is not None:
        return result.fidelity.kl
    recovery = least_recovery(result)
    return None if recovery is None else -recovery


def _measured_alike(one: Result, other: Result) -> bool:
    """Returns whether two runs' errors are of one model, and of the same tokens or the same tasks."""
    if _source_of(one) != _source_of(other):
        return False
    if one.fidelity.kl is not None or other.fidelity.kl is not None:
        return on_one_text(one, other)
    return [(row.label, row.samples) for row in one.recovery] == [(row.label, row.samples) for row in other.recovery]


def on_one_text(one: Result, other: Result) -> bool:
    """Returns whether two runs' fidelity is of the same tokens. One with no digest is judged by its text's name."""
    is_named_alike = (one.fidelity.text, one.fidelity.tokens) == (other.fidelity.text, other.fidelity.tokens)
    return is_named_alike and len({one.fidelity.samples_digest, other.fidelity.samples_digest} - {None}) < 2


def _source_of(result: Result) -> tuple[str | None, ...]:
    return result.which_model, result.revision, result.base_model, result.base_revision


def ruled_out(result: Result) -> str | None:
    """Returns why a run may not be recommended, in a few words that follow its name, or None if it may."""
    reasons = {
        "was skipped": result.status == "skipped",
        "missed its gate": result.status == "gate_missed",
        "failed": result.status == "failed",
        "failed its benchmark": result.error,
        "is emulated": result.emulated,
        "may be emulated": result.emulated is None and result.allow_emulated,
        "overflows FP16": result.overflows_fp16,
        "has lost the sink of most prompts": result.fidelity.sinks and result.fidelity.sinks.lost_in_most_prompts,
        "changed after it was verified": result.changed_since_verified,
        "was not measured": _error_of(result) is None or not result.size.export_bytes,
        "has poor fidelity": fidelity_tier(result.fidelity.kl) == "poor" and not _keeps_its_tasks(result),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def recommend(results: dict[Path, Result], names: dict[Path, str], gpu: str) -> Recommendation:
    """Takes the runs of one model for one GPU, and returns the smallest that is good enough, or the most faithful."""
    model = next(iter(results.values())).model
    left = {folder: result for folder, result in results.items() if not ruled_out(result)}
    obstacle = _why_incomparable(left, names) if left else _why_none_qualifies(results)
    if obstacle:
        return Recommendation(model, gpu, None, obstacle)
    folder, opening = _choose(left)
    sentences = [opening, *_against_the_others(folder, left, names), *_caveats(left[folder])]
    return Recommendation(model, gpu, folder, " ".join(sentences))


def is_best(result: Result, others: Iterable[Result]) -> bool:
    """Returns whether a run can be ranked, and none that is measured alike is both smaller and more faithful."""
    if not _is_ranked(result):
        return False
    size, error = _size(result), _error_of(result)
    rivals = {(_size(run), _error_of(run)) for run in others if _is_ranked(run) and _measured_alike(run, result)}
    return not any(its_size <= size and its_error <= error for its_size, its_error in rivals - {(size, error)})


def _is_ranked(result: Result) -> bool:
    return result.status in ("done", "gate_missed") and _error_of(result) is not None


def _why_incomparable(results: dict[Path, Result], names: dict[Path, str]) -> str | None:
    for one, other in combinations(results, 2):
        if _source_of(results[one]) != _source_of(results[other]):
            return (
                f"{names[one]} and {names[other]} were made from different revisions or base models, so they are "
                "not comparable. Compare the runs of one source at a time."
            )
        if not _measured_alike(results[one], results[other]):
            return (
                f"{names[one]} and {names[other]} were not measured on the same text or tasks, so they are not "
                "comparable. Measure them alike with `hyperquant evaluate`."
            )
    return None


def _keeps_its_tasks(result: Result) -> bool:
    return {row.verdict for row in result.recovery if row.verdict} == {"kept"}


def _is_faithful(result: Result) -> bool:
    return fidelity_tier(result.fidelity.kl) not in (*WEAK_TIERS, None)


def _size(result: Result) -> int:
    return result.size.export_bytes or 0


def _most_faithful(results: dict[Path, Result]) -> Path:
    return min(results, key=lambda folder: (_error_of(results[folder]), _size(results[folder]), folder))


def _choose(results: dict[Path, Result]) -> tuple[Path, str]:
    good = {folder: result for folder, result in results.items() if _is_faithful(result) or _keeps_its_tasks(result)}
    if good:
        limit = _SAME_SIZE * min(map(_size, good.values()))
        smallest = {folder: result for folder, result in good.items() if _size(result) <= limit}
        folder = _most_faithful(smallest)
        standard = "with medium fidelity or better" if _is_faithful(good[folder]) else "within its accuracy gate"
        reason = f"It is the smallest run {standard}"
        if len(smallest) > 1:
            reason += ", and the most faithful of its size"
    else:
        folder = _most_faithful(results)
        reason = "No run is shown to have medium fidelity or to keep its tasks, and this is the most faithful"
    if len(results) == 1:
        reason = "It is the only run that qualifies"
        if not good:
            reason += ", and it is not shown to have medium fidelity or to keep its tasks"
    return folder, f"{reason}: {_figures(results[folder])}."


def _figures(result: Result) -> str:
    kl = result.fidelity.kl
    if kl is None:
        return f"{in_bytes(_size(result))}, recovery {least_recovery(result):.1f}%"
    return f"{in_bytes(_size(result))}, KL {kl:.3g} ({fidelity_tier(kl)})"


def _against_the_others(folder: Path, results: dict[Path, Result], names: dict[Path, str]) -> list[str]:
    """What the reader gives up at either end."""
    chosen = results[folder]
    sentences = []
    best = _most_faithful(results)
    if _error_of(results[best]) < _error_of(chosen):
        sentences.append(f"{names[best]} is more faithful, but larger: {_figures(results[best])}.")
    smaller = {other: result for other, result in results.items() if _SAME_SIZE * _size(result) < _size(chosen)}
    if smaller:
        other = _most_faithful(smaller)
        fault = "is not shown to keep its tasks" if smaller[other].fidelity.kl is None else "loses too much"
        sentences.append(f"{names[other]} is smaller, but {fault}: {_figures(smaller[other])}.")
    return sentences


def _caveats(result: Result) -> list[str]:
    sentences = []
    if any(row.verdict == "unsure" for row in result.recovery):
        sentences.append("Its tasks had too few samples to be sure of its gate.")
    if result.fidelity.loses_sinks:
        sentences.append("It loses the attention sinks of some first tokens.")
    if result.checkpoint:
        sentences.append("It was quantized elsewhere, and nothing has checked that the engine runs it on this GPU.")
    if result.context:
        sentences.append(f"It is served with a context of {result.context:,} tokens.")
    if result.speed and result.speed.peak.speed_up:
        sentences.append(f"Its measured speed-up is {wording.speed_up(result.speed.peak)}.")
    return sentences


def _why_none_qualifies(results: dict[Path, Result]) -> str:
    clauses = []
    for reason, count in Counter(map(ruled_out, results.values())).items():
        if count > 1:
            verb, _, rest = str(reason).partition(" ")
            plural = {"was": "were", "is": "are", "has": "have", "overflows": "overflow"}.get(verb, verb)
            reason = f"{plural} {rest}".strip().replace(" its ", " their ").replace(" it was ", " they were ")
        clauses.append(f"{count} {reason}")
    return f"No run qualifies: {', '.join(clauses)}."
