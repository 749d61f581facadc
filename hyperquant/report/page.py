"""Self-contained HTML pages for a run and for a sweep."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import jinja2

from hyperquant.config import recipes
from hyperquant.config.portable import with_relative_paths
from hyperquant.config.schema import Recipe
from hyperquant.core.console import inert
from hyperquant.core.errors import RequestError
from hyperquant.core.private import last_name, without_folders
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.core.units import in_bytes
from hyperquant.planning.advice import fidelity_tier
from hyperquant.report import charts, comparison, losses, wording
from hyperquant.report.comparison import Row
from hyperquant.report.recommendation import least_recovery
from hyperquant.serve.command import for_another_machine


def run_page(result: Result, recipe: Recipe) -> str:
    """Returns the HTML page of one run."""
    floor = None
    if recipe.evaluation.max_gap is not None:
        floor = 100 * (1 - recipe.evaluation.max_gap)
    page = _environment().get_template("run.html")
    return page.render(result=result, description=recipe.description, recipe=_as_shown(recipe), floor=floor)


def comparison_page(rows: list[Row]) -> str:
    """Returns the HTML page that sets runs side by side, for a sweep and for `compare`."""
    shown = dict.fromkeys((row.name for row in rows), "")
    for row in rows:
        with suppress(RequestError):
            shown[row.name] = _as_shown(Recipe(**recipes.load(str(row.folder / RECIPE))[0]))
    return _environment().get_template("sweep.html").render(rows=rows, groups=comparison.groups_of(rows), recipes=shown)


def _as_shown(recipe: Recipe) -> str:
    return recipes.as_yaml(with_relative_paths(recipe, None), exclude_defaults=True, exclude={"digests"})


def _serving(result: Result) -> str:
    """The serve command, to be run in the run's folder."""
    model = str(result.model_path)
    shown = str(last_name(model))
    if result.checkpoint:
        shown = result.checkpoint
    elif result.status != "skipped":
        shown = f"./{Path(model).relative_to(result.run_folder)}"
    return for_another_machine(str(result.serve_command), result.engine, model, shown)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(wording=wording, charts=charts, comparison=comparison, losses=losses)
    environment.globals.update(fidelity_tier=fidelity_tier, least_recovery=least_recovery)
    environment.filters.update(in_bytes=in_bytes, inert=inert, serving=_serving, without_folders=without_folders)
    return environment
