"""What is wrong with the evaluation that a request asks for."""

from collections.abc import Iterator
from pathlib import Path

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.core.locations import absolute


def evaluation_mistakes(request: Request) -> Iterator[Problem]:
    """Yields a problem for each text, file or folder that the request's evaluation needs and lacks."""
    options = request.recipe.evaluation
    if options.max_kl is not None and options.text is None:
        yield Problem("recipe.evaluation.max_kl", "There is no text to measure it on.", "Set recipe.evaluation.text.")
    if request.task_dir and not absolute(request.task_dir).is_dir():
        yield Problem(
            "task_dir", f"There is no folder {absolute(request.task_dir)}.", "Name the folder of the task's YAML."
        )
    if options.perplexity not in (None, "wikitext") and not Path(options.perplexity).is_file():
        yield Problem(
            "recipe.evaluation.perplexity", f"There is no file {options.perplexity}.", "Use wikitext or a .txt file."
        )


def backend_mistakes(request: Request, is_made: bool) -> list[Problem]:
    """Returns the problems with the request's evaluation backend and server URLs.

    `is_made` says whether the export exists already, since only then can a server be running it.
    """
    options = request.recipe.evaluation
    key = "recipe.evaluation.backend"
    has_a_url = request.source_url or request.export_url
    if has_a_url and options.backend != "server" and not request.bench.enabled:
        return [Problem(key, "A server's URL is given, but would not be used.", f"Set {key}=server.")]
    both_are_served = is_made and request.source_url and request.export_url
    if options.tasks and options.backend == "server" and not both_are_served:
        fix = "Make the model with no tasks, serve it, then use `hyperquant evaluate RUN source_url=… export_url=…`."
        return [Problem(key, "It needs running servers for the source and the export.", fix)]
    return []
