"""Results and problems in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from hyperquant.config.recipes import as_yaml
from hyperquant.config.schema import Request
from hyperquant.core.console import inert
from hyperquant.core.errors import Problem
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE, REPORT
from hyperquant.report import losses, wording
from hyperquant.report.text import table

_MOST_PROBLEMS = 50
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}


def show_problems(out: Console, problems: Sequence[Problem], most: int | None = _MOST_PROBLEMS) -> None:
    """Prints the first `most` problems to `out`, each with its fix. With None, it prints them all."""
    for problem in problems[:most]:
        out.print(Text.assemble(("error ", "bold red"), (inert(problem.where), "bold"), f": {inert(problem.message)}"))
        if problem.fix:
            out.print(f"      {inert(problem.fix)}", style="cyan")
    if most and len(problems) > most:
        out.print(f"… and {len(problems) - most} more.")


def show_result(out: Console, result: Result) -> None:
    """Prints to `out` how a run ended, what it measured, and how to serve its model."""
    if result.status == "skipped":
        out.print(f"QUANTIZATION_SKIPPED: {inert(result.skip_reason)}")
    else:
        out.print(f"\n{inert(result.model)} in {inert(result.scheme)}, for {result.gpu}", style="bold")
        out.print(f"{wording.headline(result)}.", style=_COLOURS[wording.tone(result)])
        if result.error:
            out.print(inert(result.error), style="red")
        _show_measurements(out, result)
        out.print(f"\nReport: {inert(result.run_folder)}/{REPORT}")
    out.print(f"Model: {inert(result.model_path)}")
    if result.serve_command:
        out.print(f"Serve: {inert(result.serve_command)}")


def show_understood(out: Console, request: Request) -> None:
    """Prints to `out` the recipe that a request in words was read as. Any other request prints nothing."""
    if request.quantize:
        out.print("# The request, as a recipe", style="dim")
        out.print(inert(as_yaml(request.recipe, exclude_defaults=True)))


def _show_measurements(out: Console, result: Result) -> None:
    def show(figures: wording.Figures, numeric_from: int = 1) -> None:
        out.print("", table(figures.header, figures.rows, numeric_from), soft_wrap=False)
        if figures.method:
            out.print(inert(figures.method), style="dim")

    show(wording.fidelity_table(result))
    if result.losses and result.losses.remedy:
        out.print(f"\n{losses.remedy_effect(result)} To try it:\n{inert(result.losses.remedy.command)}")
    if result.search:
        out.print(f"The goal was {result.search.goal}. Its recipe: {inert(result.run_folder)}/{RECIPE}")
    if recovery := wording.shown_recovery(result):
        show(wording.recovery_table(recovery))
    if result.shown_answers:
        show(wording.answers_table(result.shown_answers))
    if result.server:
        out.print(f"\n{wording.server_findings(result.server)}", style="red" if result.server.failed else None)
    if result.speed:
        show(wording.speed_table(result.speed), numeric_from=2)
