"""Holds the measurements against the recipe's limits."""

from hyperquant.config.schema import Evaluation
from hyperquant.core.result import Recovery, Result

_FEWEST_SAMPLES_FOR_A_BOOTSTRAP = 30


def judged(row: Recovery, max_gap: float | None) -> Recovery:
    """The gate goes by the measured recovery; `verdict` says whether the interval agrees."""
    if max_gap is None or not row.gated:
        return row.model_copy(update={"verdict": None, "missed": False})
    floor = 100 * (1 - max_gap)
    low, high = row.interval_percent or (0, float("inf"))
    is_firm = row.lost is not None or row.samples >= _FEWEST_SAMPLES_FOR_A_BOOTSTRAP
    verdict = "kept" if is_firm and low >= floor else "lost" if is_firm and high < floor else "unsure"
    missed = row.recovery_percent is not None and row.recovery_percent < floor - 1e-9
    return row.model_copy(update={"verdict": verdict, "missed": missed})


def misses(rows: tuple[Recovery, ...], result: Result, limits: Evaluation) -> list[str]:
    fidelity, size = result.fidelity, result.size.export_bytes or 0
    floor = 100 * (1 - (limits.max_gap or 0))
    found = [f"{r.label} keeps {r.recovery_percent:.2f}%; max_gap asks for {floor:g}%." for r in rows if r.missed]
    if limits.max_kl is not None and fidelity.kl is not None and fidelity.kl > limits.max_kl:
        found.append(f"The KL divergence is {fidelity.kl:.4f}, above max_kl, {limits.max_kl:g}.")
    if result.search and result.search.max_gb and size > round(result.search.max_gb * 1e9):
        found.append(f"The weights take {size / 1e9:.6g} GB, above max_gb, {result.search.max_gb:g}.")
    return found
