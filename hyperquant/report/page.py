"""Self-contained HTML pages for a run and for a sweep."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from hyperquant.config.schema import Recipe
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.report import charts, comparison, wording
from hyperquant.report.comparison import Row


def run_page(result: Result, recipe: Recipe) -> str:
    """Returns the HTML page of one run."""
    floor = None
    if recipe.evaluation.max_gap is not None:
        floor = 100 * (1 - recipe.evaluation.max_gap)
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    only_row = Row(result.recipe, Path(), result, is_best=True)
    return _render(
        "run.html",
        result=result,
        description=recipe.description,
        recipe=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        scatter=charts.size_against_error([only_row]),
        floor=floor,
    )


def comparison_page(rows: list[Row]) -> str:
    """Returns the HTML page that sets runs side by side, for a sweep and for `compare`."""
    header, cells = comparison.filled_columns(rows)
    recipes = {}
    for row in rows:
        file = row.folder / RECIPE
        recipes[row.name] = ""
        if file.is_file():
            recipes[row.name] = file.read_text(encoding="utf-8", errors="replace")
    return _render(
        "sweep.html",
        rows=rows,
        header=header,
        cells=cells,
        scatter=charts.size_against_error(rows),
        legend=comparison.LEGEND,
        recipes=recipes,
    )


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(wording=wording, charts=charts, **values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
