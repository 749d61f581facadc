"""A plan, and the table of options, in the terminal and as JSON."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from rich.console import Console

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.console import inert
from hyperquant.core.errors import Problem
from hyperquant.core.units import in_bytes, in_gib
from hyperquant.model.anatomy import as_pattern
from hyperquant.planning.fit import Fit
from hyperquant.planning.matrix import RUNS_WELL
from hyperquant.planning.needs import Needs
from hyperquant.planning.options import Option, Options
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import Verdict
from hyperquant.report.terminal import show_problems
from hyperquant.report.text import table


def refusal_as_json(reasons: list[Problem]) -> dict[str, Any]:
    size = {"source_bytes": None, "export_bytes": None}
    return {"supported": not reasons, "reasons": [asdict(r) for r in reasons], "warnings": [], "size": size}


def plan_as_json(verdict: Verdict, needs: Needs | None) -> dict[str, Any]:
    data = refusal_as_json(verdict.reasons) | {"warnings": verdict.warnings}
    if (plan := verdict.plan) and needs:
        engine = catalog.engine(plan.request.engine)
        data |= {
            "engine": {"name": engine.name, "version": engine.version},
            "recipe": plan.recipe.model_dump(mode="json"),
            "layers": [{"pattern": name, "scheme": scheme, "count": n} for (name, scheme), n in _layers(plan).items()],
            "size": {"source_bytes": plan.source.tensor_bytes, "export_bytes": plan.export_bytes},
            "fit": asdict(plan.fit) | {"fits": plan.fit.fits},
            "this_machine": asdict(needs),
        }
        if choices := plan.choices:
            data["goal"] = {"max_kl": choices.kl_limit, "max_bytes": choices.most_bytes, "schemes": choices.schemes}
    return data


def show_plan(out: Console, request: Request, verdict: Verdict, needs: Needs | None) -> None:
    plan, scheme = verdict.plan, request.recipe.scheme or "a search for the best recipe"
    subject = f"{scheme} of {inert(plan.source.name)}" if plan else scheme
    out.print(
        f"{'Not supported' if verdict.reasons else 'Supported'}: {subject} on {_target(request)}",
        style="bold red" if verdict.reasons else "bold green",
    )
    show_problems(out, verdict.reasons)
    for warning in verdict.warnings:
        out.print(f"warning {inert(warning)}", style="yellow")
    if not (plan and needs):
        return
    if choices := plan.choices:
        out.print(f"\nGoal: {choices.goal}, from {', '.join(choices.schemes)}. Below is the smallest choice.")
    out.print()
    rows: list[list[object]] = [[name, scheme or "excluded", count] for (name, scheme), count in _layers(plan).items()]
    out.print(table(["layers", "scheme", "count"], rows, numeric_from=2), soft_wrap=False)
    source, export = plan.source.tensor_bytes, plan.export_bytes
    out.print(f"\nSize: {in_bytes(source)} → {in_bytes(export)} ({export / source:.0%})\n")
    _show_fit(out, plan.fit)
    download = f", and a download of {in_bytes(needs.download_bytes)}" if needs.download_bytes else ""
    memory, disk = in_bytes(needs.memory_bytes), in_bytes(needs.disk_bytes)
    out.print(f"\nMaking it needs about {memory} of memory and {disk} of disk{download}.")
    for problem in needs.problems:
        out.print(f"This machine cannot make it. {inert(problem.message)} {problem.fix}", style="yellow")


def show_options(out: Console, request: Request, survey: Options) -> None:
    out.print(f"{inert(survey.model)} on {_target(request)}\n", style="bold")
    header = ["scheme", "support", "bits/weight", "size", "fits", "longest context", "tokens/s*"]
    out.print(
        table(header, [_option_row(option, survey) for option in survey.options], numeric_from=2), soft_wrap=False
    )
    out.print("\n* An estimate: the bound that memory bandwidth puts on decoding one sequence.", style="dim")
    out.print(
        "Contexts assume a 16-bit KV cache. `plan` with a recipe gives every reason and the full fit.", style="dim"
    )
    out.print(f"\nRecommendation: {inert(survey.advice)}", style="bold")


def _option_row(option: Option, survey: Options) -> list[object]:
    blocked = option.obstacle and option.support != "unsupported"
    support = "not for this model" if blocked else option.support
    speed = option.estimated_tokens_per_second
    return [
        option.scheme + " ←" * (option.scheme == survey.recommended),
        "llama.cpp" if option.scheme in catalog.schemes_of("gguf") else support,
        f"{option.bits_per_weight:.2f}",
        in_bytes(option.export_bytes),
        {True: "yes", False: "no", None: "unknown"}[option.fits],
        "unknown" if option.longest_context is None else f"{option.longest_context:,}",
        "" if support not in RUNS_WELL else f"{speed:,.0f}" if speed else "unknown",
    ]


def _show_fit(out: Console, fit: Fit) -> None:
    rows: list[list[object]] = [
        ["memory", in_gib(fit.memory_bytes)],
        ["weights", in_gib(fit.weights_bytes)],
        [f"KV cache for {fit.context:,} tokens", in_gib(fit.kv_cache_bytes)],
        ["runtime overhead", in_gib(fit.overhead_bytes)],
        ["safety margin", in_gib(fit.margin_bytes if fit.memory_bytes else None)],
        ["headroom", in_gib(fit.headroom_bytes)],
        ["longest context", "unknown" if fit.longest_context is None else f"{fit.longest_context:,}"],
    ]
    out.print(table(["on each GPU", "estimate"], rows, numeric_from=1))


def _layers(plan: Plan) -> Counter[tuple[str, str | None]]:
    schemes = plan.gguf.types if plan.recipe.format == "gguf" else plan.selection.schemes
    return Counter((as_pattern(x.name), schemes.get(x)) for x in dict.fromkeys([*plan.anatomy.layers, *schemes]))


def _target(request: Request) -> str:
    engine = catalog.engine(request.engine)
    return f"{f'{request.tp} x ' * (request.tp > 1)}{request.gpu.title}, with {engine.title} {engine.version}"
