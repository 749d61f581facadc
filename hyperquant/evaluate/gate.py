"""Holds the measurements against the recipe's limits."""

import math

from hyperquant.config.schema import Evaluation
from hyperquant.core.measurements import Recovery
from hyperquant.core.result import Result

_FEWEST_SAMPLES_FOR_A_BOOTSTRAP = 30


def judged(row: Recovery, max_gap: float | None) -> Recovery:
    """Returns the row with `missed` and `verdict` set for a gate that lets a metric lose the share `max_gap`.

    The gate goes by the measured recovery; `verdict` says whether the interval agrees.
    """
    if max_gap is None or not row.gated:
        return row.model_copy(update={"verdict": None, "missed": False})
    if row.recovery_percent is None:
        return row.model_copy(update={"verdict": "unsure", "missed": False})
    floor = 100 * (1 - max_gap)
    missed = math.isnan(row.recovery_percent) or row.recovery_percent < floor - 1e-9
    return row.model_copy(update={"verdict": _verdict(row, floor), "missed": missed})


def _verdict(row: Recovery, floor: float) -> str:
    # Right-or-wrong answers have an interval that holds for few samples too. The others have a bootstrap's.
    if row.lost is None and row.samples < _FEWEST_SAMPLES_FOR_A_BOOTSTRAP:
        return "unsure"
    low, high = row.interval_percent or (0, float("inf"))
    if low >= floor:
        return "kept"
    if high < floor:
        return "lost"
    return "unsure"


def why_unjudged(rows: tuple[Recovery, ...]) -> list[str]:
    """Returns a sentence for each of the judged rows that the gate applies to, but that has no recovery."""
    sentences = []
    for row in rows:
        if row.verdict and row.recovery_percent is None:
            if row.source == 0:
                reason = "the source scores 0"
            else:
                reason = "its scores can be negative, or are not numbers"
            sentences.append(f"{row.label} cannot be judged, since {reason}.")
    return sentences


def misses(rows: tuple[Recovery, ...], result: Result, limits: Evaluation) -> list[str]:
    """Returns a sentence for each limit that is missed: by the judged rows, the KL divergence, answers or size."""
    found = []
    floor = 100 * (1 - (limits.max_gap or 0))
    for row in rows:
        if row.missed:
            found.append(f"{row.label} keeps {row.recovery_percent:.2f}%; max_gap asks for {floor:g}%.")

    unjudged = why_unjudged(rows)
    gated = [row for row in rows if row.verdict]
    if unjudged and len(unjudged) == len(gated):
        found.append("No metric could be judged. Choose a task that the source can do, or set max_gap=null.")
        found += unjudged
    elif limits.strict:
        found += unjudged
        for row in gated:
            if row.verdict == "unsure" and row.recovery_percent is not None and not row.missed:
                found.append(f"{row.label} has too few samples to tell, which evaluation.strict does not accept.")

    kl = result.fidelity.kl
    if limits.max_kl is not None and kl is not None and kl > limits.max_kl:
        found.append(f"The KL divergence is {kl:.4f}, above max_kl, {limits.max_kl:g}.")

    if result.answers:
        for fault in result.answers.faults:
            if fault.missed:
                counts = f"{fault.export} of {fault.prompts} answers, against the source's {fault.source}"
                found.append(f"The export {fault.fault} in {counts}.")
        length = result.answers.length
        if length.missed:
            found.append(f"The export's answers are {length.export / length.source - 1:.0%} longer than the source's.")

    size = result.size.export_bytes or 0
    if result.search and result.search.max_gb and size > round(result.search.max_gb * 1e9):
        found.append(f"The weights take {size / 1e9:.6g} GB, above max_gb, {result.search.max_gb:g}.")
    return found
