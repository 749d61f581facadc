"""What is wrong with the evaluation that a request asks for."""

from collections.abc import Iterator
from pathlib import Path

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.core.locations import absolute


def evaluation_mistakes(request: Request) -> Iterator[Problem]:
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
    options, key = request.recipe.evaluation, "recipe.evaluation.backend"
    urls = [url for url in (request.source_url, request.export_url) if url]
    if urls and options.backend != "server" and not request.bench.enabled:
        return [Problem(key, "A server's URL is given, but would not be used.", f"Set {key}=server.")]
    if options.tasks and options.backend == "server" and (len(urls) < 2 or not is_made):
        fix = "Make the model with no tasks, serve it, then use `hyperquant evaluate RUN source_url=… export_url=…`."
        return [Problem(key, "It needs running servers for the source and the export.", fix)]
    return []
