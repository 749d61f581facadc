"""A result in words and figures, the same for the terminal, the page and the model card."""

import shlex
from statistics import fmean
from typing import Literal, NamedTuple

from hyperquant.core.errors import some
from hyperquant.core.measurements import Answers, Fidelity, Recovery, ServerCheck, Sinks, Speed, SpeedPoint
from hyperquant.core.result import Result, TextFed
from hyperquant.core.units import in_bytes
from hyperquant.planning.advice import WEAK_TIERS, fidelity_tier
from hyperquant.report.text import without_empty_columns

_BACKENDS = {"vllm": "vLLM", "server": "the given servers"}
_TEXTS = {"self": "the source's own text", "general": "the built-in text"}
_SERVER_HOLDS = {
    "export": "the server computes this model",
    "source": "the server predicts much as the source does, and not as this model",
    "other": "the server does not compute this model",
    "unknown": "the server's log-probabilities could not be compared",
}
_RECOVERY_HEADER = ["metric", "source", "quantized", "recovery", "95% interval", "lost", "gained", "samples", "gate"]
# The titles of a `Throughput`'s figures.
_SPEED_COLUMNS = {
    "requests_per_second": "req/s",
    "output_tokens_per_second": "out tok/s",
    "total_tokens_per_second": "all tok/s",
    "ttft_median_ms": "TTFT ms",
    "ttft_p99_ms": "p99",
    "tpot_median_ms": "TPOT ms",
    "tpot_p99_ms": "p99",
}


class Figures(NamedTuple):
    """A table of measurements, which each report lays out in its own way, and sentences on how they were made."""

    header: list[str]
    rows: list[list[object]]
    method: str


def headline(result: Result) -> str:
    """Returns how the run ended, in one line with no full stop. Whatever went wrong comes first."""
    if result.status == "skipped":
        return "Skipped: serve the source"
    if result.status == "failed":
        if result.checkpoint:
            return "Failed: the evaluation did not finish"
        if result.model_path:
            return "Failed: the evaluation did not finish, though the files are sound"
        return "Failed: there is no model"

    tier = fidelity_tier(result.fidelity.kl)
    fidelity = f"fidelity is {tier} (KL {result.fidelity.kl:.3g})" if tier else "fidelity was not measured"
    gate = _gate_clause(result)
    failures = []
    if result.server and result.server.failed:
        failures.append(
            "the server's answers are clearly worse" if result.server.answers else _SERVER_HOLDS[result.server.holds]
        )
    if result.changed_since_verified:
        failures.append(f"not verified: {some(result.changed_since_verified, 2)} changed after the check")
    if gate and result.status == "gate_missed":
        failures.append(gate)
    if result.overflows_fp16:
        failures.append(f"its activations overflow the FP16 in which {result.gpu} serves it")
    if result.fidelity.sinks and result.fidelity.loses_sinks:
        failures.append(_lost_sinks(result.fidelity.sinks))

    if tier in WEAK_TIERS or result.fidelity.loses_sinks:
        clauses = [*failures, fidelity, _what_to_try(result)]
    elif failures:
        clauses = [*failures, fidelity]
    elif result.checkpoint:
        clauses = [f"measured: {fidelity}" if tier else fidelity]
    else:
        clauses = [f"verified: the files are sound{', and' if tier else ';'} {fidelity}"]
    if (failures or tier in WEAK_TIERS) and not result.changed_since_verified and not result.checkpoint:
        clauses.append("the files are sound")
    if gate and gate not in failures:
        clauses.append(gate)
    if result.answers and not result.answers.missed:
        clauses.append("its answers are not clearly worse")
    if result.server and not result.server.failed:
        clauses.append(_SERVER_HOLDS[result.server.holds])
    if result.evidence_is_text_only:
        clauses.append("the evidence covers text only")
    line = "; ".join(clauses)
    return line[0].upper() + line[1:]


def _lost_sinks(sinks: Sinks) -> str:
    if sinks.lost_in_most_prompts:
        return "the attention sink of BOS or the chat template's first token is lost, which harms most prompts"
    return f"the attention sink is lost for {sinks.lost} of {sinks.formed} first tokens, which harms prompts with those"


def _what_to_try(result: Result) -> str:
    if result.override_for_sinks and fidelity_tier(result.fidelity.kl) not in WEAK_TIERS:
        return f"try {result.override_for_sinks}, which has the same size"
    if result.search and result.search.max_gb:
        return f"no mixture that was found does better within {result.search.max_gb:g} GB, so raise recipe.goal.max_gb"
    if result.search:
        return "for a better model, lower recipe.goal.max_kl, or serve on more GPUs"
    words = [f"recipe={result.recipe_to_try or 'auto'}", *result.overrides_to_try]
    if result.format_to_try:
        words.append(f"recipe.export.format={result.format_to_try}")
    return f"try {shlex.join(words)}"


def tone(result: Result) -> Literal["good", "warn", "bad"]:
    """Returns the headline's colour. It is good only where a measurement says that the model is."""
    tier = fidelity_tier(result.fidelity.kl)
    if result.exit_code or result.overflows_fp16 or tier == "poor":
        return "bad"
    if result.fidelity.sinks and result.fidelity.loses_sinks:
        return "bad" if result.fidelity.sinks.lost_in_most_prompts else "warn"
    verdicts = {row.verdict for row in result.recovery if row.verdict}
    is_unmeasured = (tier is None and not verdicts) or (result.server and result.server.holds == "unknown")
    if tier in WEAK_TIERS or "unsure" in verdicts or is_unmeasured or result.changed_since_verified:
        return "warn"
    return "good"


def _gate_clause(result: Result) -> str | None:
    gated = [row for row in result.recovery if row.verdict]
    judged = [row for row in gated if row.recovery_percent is not None]
    if gated and not judged:
        return "its accuracy gate could not be judged"
    if result.status == "gate_missed":
        if result.answers and result.answers.missed:
            return "it missed its gate, since its answers are clearly worse"
        if {row.verdict for row in judged if row.missed} == {"unsure"}:
            return "it missed its accuracy gate, on a sample too small to be sure"
        return "it missed its accuracy gate"
    if len(judged) < len(gated):
        return "part of its accuracy gate could not be judged"
    if any(row.verdict == "unsure" for row in judged):
        return "it is within its gate as measured, but the sample is too small to be sure"
    if judged:
        return "it is within its accuracy gate"
    return None


def text_fed(text: TextFed) -> str:
    """Returns a sentence that shows how a text was read."""
    place = f"The {text.purpose} text"
    if text.column:
        place += f", from the column {text.column},"
    if text.first_sample is None:
        return f"{place} is not built in, so it is not quoted. quote_text=true shows how it starts."
    return f"{place} starts: {text.first_sample!r}"


def fidelity_table(result: Result) -> Figures:
    """Returns a table with a row for the size, and one for each measure of fidelity."""
    size = result.size
    export_size = in_bytes(size.export_bytes)
    if size.export_bytes and size.source_bytes:
        export_size += f" ({size.export_bytes / size.source_bytes:.0%})"
    rows: list[list[object]] = [["size", in_bytes(size.source_bytes), export_size]]

    fidelity = result.fidelity
    if fidelity.kl is not None:
        rows.append(["perplexity", f"{fidelity.source_perplexity:.3f}", f"{fidelity.export_perplexity:.3f}"])
        rows.append(["KL divergence", "", f"{fidelity.kl:.4f}"])
        if fidelity.worst_sample:
            rows.append(["in the worst sample", "", f"{fidelity.worst_sample.kl:.4f}"])
        for part in fidelity.positions:
            rows.append([f"after {part.label} tokens", "", f"{part.kl:.4f}"])
        rows.append(["top-1 agreement", "", f"{fidelity.top1:.1%}"])
    if fidelity.sinks and fidelity.sinks.formed:
        rows.append(["attention sinks", fidelity.sinks.formed, fidelity.sinks.formed - fidelity.sinks.lost])
    if fidelity.rerouted:
        rows.append(["other experts chosen", "", f"{mean_rerouted(fidelity):.1%}"])
    if fidelity.draft:
        rows.append(["draft head's agreement", f"{fidelity.draft.source:.1%}", f"{fidelity.draft.export:.1%}"])
    return Figures(["", "source", "quantized"], rows, measured_on(result) if fidelity.text else "")


def mean_rerouted(fidelity: Fidelity) -> float:
    """Returns the share of the routers' choices that differ, over all blocks with experts."""
    return fmean(block.share for block in fidelity.rerouted)


def measured_on(result: Result) -> str:
    """Returns a sentence that names the text on which fidelity was measured, without its folder."""
    name = _TEXTS.get(str(result.fidelity.text), result.fidelity.text)
    return f"Measured on {result.fidelity.tokens:,} tokens of {name}."


def kl_interval(interval: tuple[float, float] | None) -> str:
    """Returns an interval for a KL divergence, such as "0.021 to 0.034", or an empty string if there is none."""
    if interval is None:
        return ""
    return f"{interval[0]:#.2g} to {interval[1]:#.2g}"


def answers_table(answers: Answers) -> Figures:
    """Returns a table with a row for each fault of answers, and one for their length."""
    rows: list[list[object]] = []
    for row in answers.faults:
        change = f"{100 * (row.export - row.source) / row.prompts:+.0f} points"
        interval = f"{100 * row.interval[0]:+.0f} to {100 * row.interval[1]:+.0f}"
        counts = [f"{count} of {row.prompts}" for count in (row.source, row.export)]
        rows.append([row.fault, *counts, change, interval, "missed" if row.missed else ""])
    length = answers.length
    interval = " to ".join(f"{end - 1:+.0%}" for end in length.interval or ())
    means = [f"{length.source:.0f}", f"{length.export:.0f}", f"{length.export / length.source - 1:+.0%}"]
    rows.append(["its mean tokens", *means, interval, "missed" if length.missed else ""])

    prompts = f"prompts of {answers.file}" if answers.file else "built-in prompts"
    source, export = ("a given server" if name == "server" else _BACKENDS.get(name, name) for name in answers.backends)
    places = f"Both ran in {source}" if source == export else f"The source ran in {source}, and the export in {export}"
    method = f"Greedy answers of up to {answers.most_tokens:,} tokens, to {answers.prompts:,} {prompts}. {places}."
    header = ["an answer", "source", "quantized", "change", "95% interval", "gate"]
    return Figures(*without_empty_columns(header, rows), method)


def server_findings(check: ServerCheck) -> str:
    """Returns sentences that give the figures of a server's check, and what to do if it failed."""
    figures = check.figures
    if figures is None:
        return (
            "The server gives no log-probabilities for a prompt, or this format cannot be checked by them, so nothing "
            "shows which model it holds. Only its answers were compared with the source's."
        )
    advice = {
        "source": " Start it on this run's model.",
        "other": " It holds another model, or its kernels compute this one wrongly. Check its folder and its flags.",
    }
    return (
        f"On {figures.tokens:,} tokens, the server's log-probabilities are {figures.server_from_export:.3f} from this "
        f"model's (at most {figures.limit:.3f} passes), and {figures.server_from_source:.3f} from the source's (at "
        f"least {figures.least_from_source:.3f}). They show {max(figures.error_shown, 0):.0%} of this model's own "
        f"error (at least {figures.least_error_shown:.0%}).{advice.get(check.holds, '')}"
    )


def shown_recovery(result: Result) -> list[Recovery]:
    """Returns the recoveries that reports show. A group's tasks are only in result.json."""
    return [row for row in result.recovery if row.group is None]


def recovery_table(rows: list[Recovery]) -> Figures:
    """Returns a table of these recoveries, with where each task ran and which had the chat template, if known."""
    tasks_by_place: dict[str, dict[str, None]] = {}
    with_template: dict[str, None] = {}
    for row in rows:
        if row.backend:
            tasks_by_place.setdefault(_BACKENDS.get(row.backend, row.backend), {})[row.task] = None
        if row.chat_template:
            with_template[row.task] = None
    sentences = [f"Scored in {place}: {some(tasks, 6)}." for place, tasks in tasks_by_place.items()]
    if with_template:
        sentences.append(f"With the chat template: {some(with_template, 6)}.")
    return Figures(*without_empty_columns(_RECOVERY_HEADER, list(map(_recovery_cells, rows))), " ".join(sentences))


def _recovery_cells(row: Recovery) -> list[object]:
    label = row.label if row.higher_is_better else f"{row.label} ↓"
    # Only right-or-wrong answers can be lost, and their score is a share.
    if row.lost is not None:
        scores = [f"{100 * row.source:.2f}", f"{100 * row.quantized:.2f}"]
    else:
        scores = [f"{row.source:.4g}", f"{row.quantized:.4g}"]
    recovery = "undefined" if row.recovery_percent is None else f"{row.recovery_percent:.2f}%"
    interval = "{:.1f} to {:.1f}%".format(*row.interval_percent) if row.interval_percent else ""
    flips = ["" if count is None else count for count in (row.lost, row.gained)]
    return [label, *scores, recovery, interval, *flips, row.samples, _gate(row)]


def _gate(row: Recovery) -> str:
    if row.verdict != "unsure":
        return row.verdict or ""
    if row.recovery_percent is None:
        return "cannot be judged"
    if row.missed:
        return "missed; too few samples to tell"
    return "too few samples to tell"


def speed_table(speed: Speed) -> Figures:
    """Returns the benchmark's table: for each load, the source's row and the export's."""
    rows: list[list[object]] = []
    for point in speed.points:
        load = f"{point.input_len} → {point.output_len}, {point.concurrency}"
        source = [rounded(getattr(point.source, name)) for name in _SPEED_COLUMNS]
        export = [rounded(getattr(point.export, name)) for name in _SPEED_COLUMNS]
        rows.append([load, "source", *source, point.source.failed, ""])
        rows.append(["", "export", *export, point.export.failed, speed_up(point)])
    method = (
        f"Served by {speed.engine} and loaded by {speed.generator}, on the hardware where the benchmark ran. "
        "TTFT is the median time to the first token, and TPOT for each one after it."
    )
    return Figures(["in → out, streams", "model", *_SPEED_COLUMNS.values(), "failed", "speed-up"], rows, method)


def speed_up(point: SpeedPoint) -> str:
    """Returns the speed-up under one load, such as "1.50x", or an empty string where it is unknown."""
    if point.speed_up is None:
        return ""
    return f"{point.speed_up:.2f}x"


def rounded(figure: float) -> str:
    """Returns the figure with fewer decimals the larger it is: 1.23, 12.3, 123, 1,234."""
    if figure >= 100:
        return f"{figure:,.0f}"
    if figure >= 10:
        return f"{figure:,.1f}"
    return f"{figure:,.2f}"
