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
    max_gap = recipe.evaluation.max_gap
    return _render(
        "run.html",
        result=result,
        description=recipe.description,
        recipe=yaml.safe_dump(
            recipe.model_dump(mode="json", exclude_defaults=True), sort_keys=False, allow_unicode=True
        ),
        scatter=charts.size_against_error([Row(result.recipe, Path(), result, True)]),
        floor=None if max_gap is None else 100 * (1 - max_gap),
    )


def comparison_page(rows: list[Row]) -> str:
    header, cells = comparison.filled_columns(rows)
    files = {row.name: row.folder / RECIPE for row in rows}
    return _render(
        "sweep.html",
        rows=rows,
        header=header,
        cells=cells,
        scatter=charts.size_against_error(rows),
        legend=comparison.LEGEND,
        recipes={name: file.read_text("utf-8", "replace") if file.is_file() else "" for name, file in files.items()},
    )


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(wording=wording, charts=charts, **values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
