"""Self-contained HTML pages for a run and for a sweep."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from hyperquant.config.schema import Recipe
from hyperquant.core.console import inert
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.core.units import in_bytes
from hyperquant.planning.advice import fidelity_tier
from hyperquant.report import charts, comparison, losses, wording
from hyperquant.report.comparison import Row
from hyperquant.report.recommendation import least_recovery


def run_page(result: Result, recipe: Recipe) -> str:
    """Returns the HTML page of one run."""
    floor = None
    if recipe.evaluation.max_gap is not None:
        floor = 100 * (1 - recipe.evaluation.max_gap)
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    return _render(
        "run.html",
        result=result,
        description=recipe.description,
        recipe=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        floor=floor,
    )


def comparison_page(rows: list[Row]) -> str:
    """Returns the HTML page that sets runs side by side, for a sweep and for `compare`."""
    recipes = {}
    for row in rows:
        file = row.folder / RECIPE
        recipes[row.name] = ""
        if file.is_file():
            recipes[row.name] = file.read_text(encoding="utf-8", errors="replace")
    return _render(
        "sweep.html",
        rows=rows,
        groups=comparison.groups_of(rows),
        recipes=recipes,
    )


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(wording=wording, charts=charts, comparison=comparison, losses=losses)
    environment.globals.update(fidelity_tier=fidelity_tier, least_recovery=least_recovery)
    environment.filters.update(in_bytes=in_bytes, inert=inert)
    return environment
