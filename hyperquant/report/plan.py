"""A plan, and the table of options, in the terminal and as JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from rich.console import Console

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.console import inert
from hyperquant.core.errors import Problem
from hyperquant.core.units import in_bytes, in_gib, in_time
from hyperquant.model import names
from hyperquant.planning.expert_text import ExpertText, expert_text, obstacle_to_balancing
from hyperquant.planning.fit import Fit
from hyperquant.planning.needs import Needs
from hyperquant.planning.options import SOURCE, Option, Options
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import Verdict
from hyperquant.report.terminal import show_problems
from hyperquant.report.text import table, without_empty_columns
from hyperquant.serve.command import serve_command


def refusal_as_json(reasons: list[Problem]) -> dict[str, Any]:
    """Returns the keys that `plan --json` always prints, for a request that these reasons stop."""
    return {
        "supported": not reasons,
        "reasons": [asdict(reason) for reason in reasons],
        "warnings": [],
        "size": {"source_bytes": None, "export_bytes": None},
    }


def plan_as_json(verdict: Verdict, needs: Needs | None) -> dict[str, Any]:
    """Returns what `plan --json` prints: the verdict and, where there is a plan, its layers, size and fit."""
    data = refusal_as_json(verdict.reasons)
    data["warnings"] = verdict.warnings
    plan = verdict.plan
    if not plan or not needs:
        return data

    engine = catalog.engine(plan.request.engine)
    data["gpu"] = plan.request.gpu.name
    data["engine"] = {"name": engine.name, "version": engine.version}
    data["recipe"] = plan.recipe.model_dump(mode="json")
    data["layers"] = [
        {"pattern": pattern, "scheme": scheme, "count": count} | ({"as_released": True} if is_kept else {})
        for (pattern, scheme, is_kept), count in _layer_counts(plan).items()
    ]
    data["size"] = {"source_bytes": plan.source.stored_bytes, "export_bytes": plan.export_bytes}
    data["fit"] = asdict(plan.fit) | {"fits": plan.fit.fits, "tp": plan.request.tp, "dp": plan.request.dp}
    if plan.request.concurrency:
        fewest = plan.serving.fewest_gpus
        data["fit"]["fewest_gpus"] = fewest and asdict(fewest)
    data["this_machine"] = asdict(needs)
    if text := expert_text(plan):
        data["expert_text"] = asdict(text)
    if choices := plan.choices:
        data["goal"] = {"max_kl": choices.kl_limit, "max_bytes": choices.most_bytes, "schemes": choices.schemes}
    return data


def show_plan(out: Console, request: Request, verdict: Verdict, needs: Needs | None) -> None:
    """Prints the verdict to `out` and, where there is a plan, its layers, size, fit and needs."""
    _show_verdict(out, request, verdict)
    plan = verdict.plan
    if not plan or not needs:
        return
    if choices := plan.choices:
        out.print(f"\nGoal: {choices.goal}, from {', '.join(choices.schemes)}. Below is the smallest choice.")
    out.print()
    _show_layers(out, plan)
    source = plan.source
    if source.merge:
        out.print(f"\nThe source is a LoRA adapter. It is merged into {inert(source.merge.base.name)} as it is read.")
    if source.storage and source.encoded_weights:
        expansion = f"What is rounded again is first expanded to {source.dtype}."
        out.print(f"\nThe source is in {source.storage.title}. {expansion}")
    source_bytes = source.stored_bytes
    export_bytes = plan.export_bytes
    out.print(f"\nSize: {in_bytes(source_bytes)} → {in_bytes(export_bytes)} ({export_bytes / source_bytes:.0%})\n")
    _show_fit(out, plan.fit)
    if request.concurrency and plan.fit.memory_bytes:
        out.print(f"To serve {request.concurrency:,} at once takes {plan.serving.fewest_gpus or 'over 32 GPUs'}.")
    if text := expert_text(plan):
        _show_expert_text(out, text)
    if layer := obstacle_to_balancing(plan):
        out.print(inert(f"The experts' input is not balanced, since {layer.name} reads it too, and stays as it is."))
    _show_needs(out, needs)
    if not verdict.reasons and not needs.problems and source.files:
        out.print("To make it, run the same command without `plan`.")


def options_as_json(request: Request, survey: Options) -> dict[str, Any]:
    """Returns what `plan --json` prints with no recipe. Its first keys are a plan's, for what is recommended."""
    size = next((option.export_bytes for option in survey.options if option.name == survey.recommended), None)
    opening = {"supported": size is not None, "reasons": [], "size": {"export_bytes": size}, "gpu": request.gpu.name}
    return opening | asdict(survey) | {"serve_command": _serving_the_source(request, survey)}


def _serving_the_source(request: Request, survey: Options) -> str | None:
    """The command that serves the model as it is, if that is what is recommended."""
    if survey.recommended != SOURCE:
        return None
    if request.concurrency and (layout := survey.options[0].fewest_gpus):
        request = request.model_copy(update={"tp": layout.tp, "dp": layout.dp})
    return serve_command(request, request.recipe.model or "ID")


def show_options(out: Console, request: Request, survey: Options) -> None:
    """Prints a table of the source and of what the request's GPU and engine run well, with a recommendation."""
    out.print(f"{inert(survey.model)} on {_target(request)}\n", style="bold")
    shown = [option for option in survey.options if option.runs_well or option.name == SOURCE]
    header = ["choice", "support", "loss*", "size", "sequences", "tokens/s*", "fewest GPUs"]
    rows = [_option_row(option, survey) for option in shown]
    out.print(table(*without_empty_columns(header, rows), numeric_from=3), soft_wrap=False)
    cache = "an FP8" if request.recipe.kv_cache else "a 16-bit"
    load = f"{request.concurrency or 1:,} at once"
    notes = [
        f"\nSequences have {survey.context:,} tokens, in {cache} cache. The fewest GPUs are those that serve {load}.",
        "* An estimate. The loss is usual for such a scheme, and memory bandwidth bounds one sequence's speed.",
    ]
    if others := [option.name for option in survey.options if option not in shown]:
        notes.append(f"These do not run well here, and `plan` with a recipe says why: {', '.join(others)}.")
    out.print("\n".join(notes), style="dim")
    _show_warnings(out, survey.warnings)
    if not survey.task_warnings:
        out.print(f"Scoring tasks would hold the whole model, in about {in_bytes(survey.task_memory_bytes)}.")
    _show_warnings(out, survey.task_warnings)
    out.print(f"\nRecommendation: {inert(survey.advice)}", style="bold")
    if command := _serving_the_source(request, survey):
        out.print(f"Serve: {inert(command)}")


def _option_row(option: Option, survey: Options) -> list[object]:
    return [
        f"{option.name} ←" if option.name == survey.recommended else option.name,
        "native" if option.is_native else option.support,
        option.expected_loss or "",
        in_bytes(option.export_bytes),
        _count(option.sequences) if any(it.sequences for it in survey.options) else "",
        _count(option.estimated_tokens_per_second) if option.fits is not False else "",
        str(option.fewest_gpus or "").replace(" GPUs", "").removesuffix(" GPU"),
    ]


def _show_verdict(out: Console, request: Request, verdict: Verdict) -> None:
    subject = request.recipe.scheme or "a search for the best recipe"
    if verdict.plan:
        request = verdict.plan.request
        subject += f" of {inert(verdict.plan.source.name)}"
    if verdict.reasons:
        out.print(f"Not supported: {subject} on {_target(request)}", style="bold red")
    else:
        out.print(f"Supported: {subject} on {_target(request)}", style="bold green")
    show_problems(out, verdict.reasons)
    _show_warnings(out, verdict.warnings)


def _show_layers(out: Console, plan: Plan) -> None:
    rows: list[list[object]] = []
    for (pattern, scheme, is_kept), count in _layer_counts(plan).items():
        rows.append([pattern, f"{scheme}, as released" if is_kept else scheme or "excluded", count])
    out.print(table(["layers", "scheme", "count"], rows, numeric_from=2), soft_wrap=False)


def _show_fit(out: Console, fit: Fit) -> None:
    margin_bytes = fit.margin_bytes if fit.memory_bytes else None
    rows: list[list[object]] = [
        ["memory", in_gib(fit.memory_bytes)],
        ["weights", in_gib(fit.weights_bytes)],
        [f"KV cache for {fit.context:,} tokens", in_gib(fit.kv_cache_bytes)],
        ["runtime overhead", in_gib(fit.overhead_bytes)],
        ["safety margin", in_gib(margin_bytes)],
        ["headroom", in_gib(fit.headroom_bytes)],
        ["longest context", _count(fit.longest_context)],
    ]
    out.print(table(["on each GPU", "estimate"], rows, numeric_from=1))
    if fit.sequences:
        out.print(
            f"The cache holds {fit.cache_tokens:,} tokens in all. Sequences of {fit.context:,}: {fit.sequences:,}."
        )


def _show_expert_text(out: Console, text: ExpertText) -> None:
    sentences = [f"The average expert sees up to {text.tokens:,} calibration tokens."]
    if text.general_samples:
        sentences.append(
            f"That includes {text.general_samples:,} samples of the built-in general text, since one kind of text "
            "reaches only part of what an expert knows. recipe.calibration.general_samples=0 leaves them out."
        )
    if text.pooled_tokens:
        sentences.append(
            f"An expert's first layers also learn from the whole block's tokens, which count as {text.pooled_tokens:,}."
        )
    if text.tokens < text.columns_alone:
        sentences.append(
            f"A layer of {text.columns_alone:,} columns has only the expert's own, and would have one for each column "
            f"with recipe.calibration.samples={text.samples_needed}."
        )
    out.print("\n" + " ".join(sentences))


def _show_needs(out: Console, needs: Needs) -> None:
    amounts = f"{in_bytes(needs.memory_bytes)} of memory and {in_bytes(needs.disk_bytes)} of disk"
    if needs.download_bytes:
        amounts += f", and a download of {in_bytes(needs.download_bytes)}"
    out.print(f"\nMaking it needs about {amounts}.")
    if needs.seconds:
        out.print(
            f"On this machine it should take about {in_time(needs.seconds)}, without any download, tasks or answers."
        )
    if needs.gpu_memory_bytes:
        amounts = f"{in_bytes(needs.gpu_memory_bytes)} on one GPU"
        if needs.whole_model_bytes:
            amounts += f", and {in_bytes(needs.whole_model_bytes)} on all GPUs together for tasks or `self` text"
        out.print(f"It runs on a GPU, and needs about {amounts}.")
    if needs.forward_passes:
        passes = f"{needs.forward_passes} forward"
        if needs.backward_passes:
            passes += f" and {needs.backward_passes} backward"
        out.print(f"Passes of the calibration text through each block: at least {passes}.")
    for problem in needs.problems:
        out.print(f"This machine cannot make it. {inert(problem.message)} {problem.fix}", style="yellow")
    _show_warnings(out, needs.warnings)


def _show_warnings(out: Console, warnings: Iterable[str | Problem]) -> None:
    for warning in warnings:
        text = warning if isinstance(warning, str) else f"{warning.message} {warning.fix}"
        out.print(f"warning {inert(text)}", style="yellow")


def _layer_counts(plan: Plan) -> Counter[tuple[str, str | None, bool]]:
    """Counts the layers by name pattern, by scheme, which is None in 16 bits, and by whether they stay as released."""
    condensed = plan.condensed
    schemes = plan.format_rules.stored_schemes(condensed)
    counts: Counter[tuple[str, str | None, bool]] = Counter()
    for layer in dict.fromkeys([*condensed.anatomy.layers, *schemes]):
        counts[names.pattern_of(layer), schemes.get(layer), layer in condensed.selection.kept] += layer.copies
    return counts


def _target(request: Request) -> str:
    engine = catalog.engine(request.engine)
    gpus = request.gpu.title
    if request.tp * request.dp > 1:
        gpus = f"{request.tp * request.dp} x {gpus}"
    return f"{gpus}, with {engine.title} {engine.version}"


def _count(number: float | None) -> str:
    return "unknown" if number is None else f"{number:,.0f}"
