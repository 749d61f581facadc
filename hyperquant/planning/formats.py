"""Checks a request against its format's entry in conf/formats.yaml, and against that format's own rules."""

from collections.abc import Iterator
from importlib.util import find_spec
from operator import attrgetter

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.errors import Problem
from hyperquant.planning.plan import Plan


def recipe_mistakes(recipe: Recipe) -> Iterator[Problem]:
    """Yields a problem for each of the recipe's schemes and keys that its format does not have."""
    entry = recipe.format
    if recipe.scheme is not None and recipe.scheme not in entry.schemes:
        fix = f"Use {entry.advice}"
        home = catalog.format_of_scheme(recipe.scheme)
        if home.export != catalog.default_format().export:
            fix = f"Set recipe.export.format={home.export}."
        yield Problem("recipe.scheme", f"{recipe.scheme} cannot be written as {entry.title}.", fix)
    for scheme in sorted(set(recipe.layers.values())):
        if scheme not in entry.schemes:
            yield Problem("recipe.layers", f"{scheme} cannot be written as {entry.title}.", f"Use {entry.advice}")

    for key in entry.lacks:
        given = attrgetter(key)(recipe)
        if given:
            nothing = "[]" if isinstance(given, tuple) else "null"
            yield Problem(f"recipe.{key}", f"It does not work with {entry.title}.", f"Set 'recipe.{key}={nothing}'.")


def engine_refusals(request: Request) -> list[Problem]:
    """The problem, if there is one, that the request's engine does not load its format."""
    entry = request.recipe.format
    if request.engine in entry.engines:
        return []
    message = f"{catalog.engine(request.engine).title} does not load {entry.title}."
    return [Problem("engine", message, f"Use engine={entry.engines[0]}.")]


def model_mistakes(plan: Plan) -> Iterator[Problem]:
    """Yields each reason why this model cannot be written in the plan's format."""
    if plan.source.storage and plan.recipe.format.source_copies:
        title = plan.recipe.format.title
        message = f"{title} is made from an unquantized copy on disk, and {plan.source.name} is a quantized model."
        yield Problem("model", message, "Start from a BF16 or FP16 model, or use a recipe that writes safetensors.")
    if not plan.recipe.format.in_our_schemes and any(layer.in_draft for layer in plan.selection.schemes):
        yield Problem("recipe.layers", "In this format a recipe cannot quantize the draft head.", "Leave mtp out.")
    yield from plan.format_rules.problems(plan.condensed)
    if plan.source.file_format not in (None, plan.recipe.format.name):
        entry = catalog.formats()[str(plan.source.file_format)]
        fix = f"Use recipe={entry.recipes['*']}, or safetensors."
        yield Problem("model", f"A {entry.title} file can only be made into another.", fix)


def missing_tools(plan: Plan) -> list[Problem]:
    """The packages and programs that the plan's format needs and this machine lacks."""
    entry = plan.recipe.format
    if entry.needs and not find_spec(entry.needs):
        fix = f'In a clone of hyperquant, run `pip install ".[{entry.name}]"`.'
        return [Problem("recipe", f"{entry.title} needs the package {entry.needs}.", fix)]
    return plan.format_rules.missing_tools(plan)
