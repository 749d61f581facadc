"""hyperquant plan KEY=VALUE… [--json]"""

from dataclasses import asdict

from hyperquant.cli.arguments import parser_for, print_json, with_config_dir
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Request
from hyperquant.core.console import console
from hyperquant.core.errors import RequestError
from hyperquant.jobs.planner import capabilities
from hyperquant.jobs.preview import preview
from hyperquant.planning.options import survey_options
from hyperquant.report.plan import plan_as_json, show_options, show_plan
from hyperquant.report.terminal import show_understood


def main(words: list[str]) -> int:
    """Prints the plan for the overrides in `words`, or every scheme if they name no recipe. Returns the exit code."""
    parser = parser_for("plan", "The verdict of a job, without doing it. With no recipe, a table of every scheme.")
    parser.add_overrides("as for the job; params=7b replaces model=")
    parser.add_config_dir()
    arguments = parser.parse_intermixed_args(words)
    request = request_from(with_config_dir(arguments.overrides, arguments.config_dir), needs_recipe=False)
    if request.recipe.scheme or request.recipe.goal:
        return _plan(request, arguments.json)
    return _options(request, arguments.json)


def _plan(request: Request, as_json: bool) -> int:
    verdict, needs = preview(request)
    if as_json:
        print_json(plan_as_json(verdict, needs))
    else:
        show_understood(console(), request)
        show_plan(console(), request, verdict, needs)

    # A job that skips what is unsupported is stopped only by mistakes.
    stops_job = verdict.reasons
    if request.on_unsupported == "skip":
        stops_job = verdict.mistakes
    if stops_job:
        return RequestError.exit_code
    return 0


def _options(request: Request, as_json: bool) -> int:
    survey = survey_options(request, capabilities())
    if not as_json:
        show_options(console(), request, survey)
        return 0

    # The JSON starts with the same keys as a plan's, and they describe the recommended scheme.
    supported = False
    export_bytes = None
    for option in survey.options:
        if option.scheme == survey.recommended:
            supported = True
            export_bytes = option.export_bytes
            break
    print_json({"supported": supported, "reasons": [], "size": {"export_bytes": export_bytes}, **asdict(survey)})
    return 0
