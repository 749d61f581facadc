"""Which algorithms can run on a model, with which schemes, and in which order."""

from collections.abc import Iterator

from hyperquant.config import catalog
from hyperquant.config.catalog import Declaration, declarations
from hyperquant.config.schema import Recipe
from hyperquant.core.errors import Problem
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint

_KEY = "recipe.algorithm"


def check_combination(recipe: Recipe) -> Iterator[Problem]:
    """Yields what is wrong with the recipe's algorithms, among themselves and with its schemes."""
    stages = list(catalog.algorithm_stages().values())
    position_of = {name: position for position, stage in enumerate(stages) for name in stage}
    positions = [position_of[name] for name in recipe.algorithm]
    if positions != sorted(set(positions)):
        order = "; ".join(", ".join(stage) for stage in stages)
        message = f"In [{', '.join(recipe.algorithm)}], one algorithm would undo another."
        yield Problem(_KEY, message, f"List at most one of each, in this order: {order}.")
    for name in recipe.algorithm:
        needed = declarations()[name].needs_algorithm
        if needed and needed not in recipe.algorithm:
            yield Problem(_KEY, f"{name} only prepares for {needed}.", f"Write [{name}, {needed}].")
    for scheme in dict.fromkeys([recipe.scheme, *recipe.layers.values()]):
        if scheme in catalog.schemes():
            yield from _scheme_problems(recipe.algorithm, str(scheme))


def without_optional(recipe: Recipe, source: Checkpoint, anatomy: Anatomy) -> tuple[Recipe, list[str]]:
    """The recipe without the optional algorithms that cannot run on this model, and a warning for each."""
    kept = []
    warnings = []
    for name in recipe.algorithm:
        if declarations()[name].is_optional and _obstacle(declarations()[name], source, anatomy):
            warnings.append(f"{name} is left out, since it has no config for the model type {source.model_type}.")
        else:
            kept.append(name)
    return recipe.model_copy(update={"algorithm": tuple(kept)}), warnings


def check_model(recipe: Recipe, source: Checkpoint, anatomy: Anatomy) -> Iterator[Problem]:
    """Yields a problem for each of the recipe's algorithms that cannot run on this model."""
    for_any_model = []
    for name, declaration in declarations().items():
        if not (declaration.needs_family or declaration.needs_algorithm or declaration.rotates_inputs):
            for_any_model.append(name)
    for name in recipe.algorithm:
        obstacle = _obstacle(declarations()[name], source, anatomy)
        if obstacle:
            message = f"{name} has no config for the model type {source.model_type}: {obstacle}."
            yield Problem(_KEY, message, f"Use {', '.join(for_any_model)}, which need none.")


def model_warnings(recipe: Recipe, anatomy: Anatomy) -> Iterator[str]:
    """Yields what the recipe's algorithms will cost this model, beyond rounding."""
    for name in recipe.algorithm:
        if declarations()[name].rotates and anatomy.draft:
            yield f"{name} does not turn the head for multi-token prediction, so the model is served without it."


def _obstacle(declaration: Declaration, source: Checkpoint, anatomy: Anatomy) -> str | None:
    if not declaration.needs_family:
        return None
    if source.family is None:
        return "no file in conf/families/ says how its layers connect"
    if not declaration.rotates:
        return None
    for key, reason in source.family.no_rotation_with.items():
        if source.setting(key):
            return reason
    if source.family.no_rotation is None and anatomy.has_tower and not anatomy.projectors:
        return "no file in conf/families/ says which layers feed it images or sound, and those would have to turn too"
    return source.family.no_rotation


def _scheme_problems(names: tuple[str, ...], scheme_name: str) -> Iterator[Problem]:
    scheme = catalog.schemes()[scheme_name]
    for name in names:
        reason = declarations()[name].why_unsuited(scheme)
        if reason:
            suited = [other for other in declarations() if not declarations()[other].why_unsuited(scheme)]
            message = f"{name} cannot round to {scheme_name}, which has {reason}."
            yield Problem(_KEY, message, f"Use {', '.join(suited)}, or another scheme.")
            return
