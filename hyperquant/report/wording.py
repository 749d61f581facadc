"""A result in words and figures, the same for the terminal, the page and the model card."""

from pathlib import Path

from hyperquant.core.result import Recovery, Result, Speed, SpeedPoint
from hyperquant.core.units import in_bytes
from hyperquant.report.text import without_empty_columns

_RECOVERY_HEADER = ["metric", "source", "quantized", "recovery", "95% interval", "lost", "gained", "samples", "gate"]
_VERDICTS = {"kept": "kept", "lost": "lost", "unsure": "too few samples to tell", None: ""}


def headline(result: Result) -> str:
    if result.status == "skipped":
        return "Skipped: serve the source"
    if result.status == "failed":
        return "Verified, but its evaluation failed" if result.model_path else "Failed: there is no model"
    if result.status == "gate_missed":
        doubtful = {row.verdict for row in result.recovery if row.missed} == {"unsure"}
        return "Verified, but it missed its accuracy gate" + ", on a sample too small to be sure" * doubtful
    verdicts = {row.verdict for row in result.recovery} - {None}
    if "unsure" in verdicts:
        return "Verified; within its gate as measured, but the sample is too small to be sure"
    return "Verified, and within its accuracy gate" if verdicts else "Verified"


def fidelity_rows(result: Result) -> list[list[object]]:
    size, fidelity = result.size, result.fidelity
    share = f" ({size.export_bytes / size.source_bytes:.0%})" if size.export_bytes and size.source_bytes else ""
    rows: list[list[object]] = [["size", in_bytes(size.source_bytes), in_bytes(size.export_bytes) + share]]
    if fidelity.kl is not None:
        rows += [
            ["perplexity", f"{fidelity.source_perplexity:.3f}", f"{fidelity.export_perplexity:.3f}"],
            ["KL divergence", "", f"{fidelity.kl:.4f}"],
            ["top-1 agreement", "", f"{fidelity.top1:.1%}"],
        ]
    return rows


def shown_recovery(result: Result) -> list[Recovery]:
    """A group's tasks are only in result.json."""
    return [row for row in result.recovery if row.group is None]


def _recovery_cells(row: Recovery) -> list[object]:
    is_share = row.lost is not None
    verdict = _VERDICTS[row.verdict]
    return [
        row.label + " ↓" * (not row.higher_is_better),
        *(f"{100 * score:.2f}" if is_share else f"{score:.4g}" for score in (row.source, row.quantized)),
        "undefined" if row.recovery_percent is None else f"{row.recovery_percent:.2f}%",
        "{:.1f} to {:.1f}%".format(*row.interval_percent) if row.interval_percent else "",
        *("" if count is None else count for count in (row.lost, row.gained)),
        row.samples,
        f"missed; {verdict}" if row.missed and row.verdict == "unsure" else verdict,
    ]


def recovery_table(rows: list[Recovery]) -> tuple[list[str], list[list[object]]]:
    return without_empty_columns(_RECOVERY_HEADER, [_recovery_cells(row) for row in rows])


def measured_on(result: Result) -> str:
    text = str(result.fidelity.text)
    name = "the source's own text" if text == "self" else Path(text).name if text.startswith("/") else text
    return f"Measured on {result.fidelity.tokens:,} tokens of {name}."


def speed_table(speed: Speed) -> tuple[list[str], list[list[object]]]:
    header = ["in → out, streams", "model", "req/s", "out tok/s", "all tok/s", "TTFT ms", "p99", "TPOT ms", "p99"]
    rows: list[list[object]] = []
    for point in speed.points:
        load = f"{point.input_len} → {point.output_len}, {point.concurrency}"
        for label, role, ratio in ((load, "source", ""), ("", "export", speed_up(point))):
            got = getattr(point, role)
            rates = (got.requests_per_second, got.output_tokens_per_second, got.total_tokens_per_second)
            times = (got.ttft_median_ms, got.ttft_p99_ms, got.tpot_median_ms, got.tpot_p99_ms)
            rows.append([label, role, *map(rounded, (*rates, *times)), got.failed, ratio])
    return [*header, "failed", "speed-up"], rows


def speed_up(point: SpeedPoint) -> str:
    return "" if point.speed_up is None else f"{point.speed_up:.2f}x"


def rounded(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}"


def speed_method(speed: Speed) -> str:
    return (
        f"Served by {speed.engine} and loaded by {speed.generator}, on the hardware where the benchmark ran. "
        "TTFT is the median time to the first token, and TPOT for each one after it."
    )
