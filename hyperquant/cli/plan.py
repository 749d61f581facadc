"""hyperquant plan KEY=VALUE… [--json]"""

from typing import Any

from hyperquant.cli.arguments import parser_for, with_config_dir
from hyperquant.cli.json_output import print_json
from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.errors import RequestError
from hyperquant.formats import all_formats
from hyperquant.jobs.preview import preview
from hyperquant.planning.options import survey_options
from hyperquant.planning.source import OpenModels
from hyperquant.report.plan import options_as_json, plan_as_json, show_options, show_plan
from hyperquant.report.terminal import show_understood


def main(words: list[str]) -> int:
    """Prints the plan for the overrides in `words`, or every scheme if they name no recipe. Returns the exit code."""
    parser = parser_for("plan", "The verdict of a job, without doing it. With no recipe, a table of every scheme.")
    parser.add_overrides("as for the job; gpu=A,B plans for each, and model= may be a config.json or params=7b")
    parser.add_config_dir()
    arguments = parser.parse_intermixed_args(words)
    overrides = with_config_dir(arguments.overrides, arguments.config_dir)
    requests = [request_from(of_one, needs_recipe=False) for of_one in _for_each_gpu(overrides)]

    models = OpenModels()
    documents: list[dict[str, Any]] = []
    is_stopped = False
    for request in requests:
        if documents and not arguments.json:
            console().print()
        if request.recipe.scheme or request.recipe.goal:
            verdict, needs = preview(request, models)
            documents.append(plan_as_json(verdict, needs))
            # A job that skips what is unsupported is stopped only by mistakes.
            is_stopped |= bool(verdict.mistakes if request.on_unsupported == "skip" else verdict.reasons)
            if not arguments.json:
                show_understood(console(), request)
                show_plan(console(), request, verdict, needs)
        else:
            survey = survey_options(request, all_formats(), models)
            documents.append(options_as_json(request, survey))
            if not arguments.json:
                show_options(console(), request, survey)

    if arguments.json and len(documents) == 1:
        print_json(documents[0])
    elif arguments.json:
        reasons = [reason for document in documents for reason in document["reasons"]]
        by_gpu = {request.gpu.name: document for request, document in zip(requests, documents, strict=True)}
        print_json({"supported": all(it["supported"] for it in documents), "reasons": reasons, "gpus": by_gpu})
    return RequestError.exit_code if is_stopped else 0


def _for_each_gpu(words: list[str]) -> list[list[str]]:
    """The words once for each name in gpu=A,B."""
    for place, word in enumerate(words):
        # With a dot, it may be a file that has a comma in its name.
        if word.lower().startswith("gpu=") and "," in word and "." not in word:
            names = dict.fromkeys(name.strip() for name in word.partition("=")[2].split(","))
            return [[*words[:place], f"gpu={name}", *words[place + 1 :]] for name in names]
    return [words]
