"""Grades a measured fidelity, and says which recipe should do better."""

from hyperquant.config import catalog, overrides, recipes
from hyperquant.config.catalog import LayerKind
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.conf import read_conf
from hyperquant.model.names import matches
from hyperquant.planning import matrix

WEAK_TIERS = ("low", "poor")
"""The tiers at which another recipe is advised."""


def fidelity_tier(kl: float | None) -> str | None:
    """The best of the qualities in conf/search.yaml that this KL divergence meets, or "poor". None gives None."""
    if kl is None:
        return None
    limits: dict[str, float] = read_conf("search")["qualities"]
    return min((tier for tier in limits if kl <= limits[tier]), key=limits.__getitem__, default="poor")


def recipe_to_try(request: Request) -> str:
    """A shipped recipe that is more faithful than the request's, and runs well on its GPU. The last resort is auto."""
    current = request.recipe
    for name, weaker_schemes in current.format.more_faithful.items():
        if not matches(str(current.scheme), weaker_schemes):
            continue
        recipe = Recipe(**recipes.shipped(name))
        # The user's own recipe may be this one, or have no more to gain from its algorithms.
        if recipe.scheme == current.scheme and set(recipe.algorithm[-1:]) <= set(current.algorithm):
            continue
        if recipe.include_layers and recipe.include_layers != current.include_layers:
            continue
        engine = request.loader
        if recipe.scheme not in current.format.schemes:
            engine = catalog.engine(recipe.format.engines[0])
        if matrix.runs_well(matrix.rule_for(engine, request.gpu, str(recipe.scheme), _kind_of_layers(recipe))):
            return name
    return "auto"


def override_for_sinks(request: Request) -> str | None:
    """The override to a scheme with the same weights and wider activations, if there is one that runs well."""
    recipe = request.recipe
    scheme = catalog.schemes().get(str(recipe.scheme))
    kind = _kind_of_layers(recipe)
    if scheme is None or matrix.inputs_as(request.loader, request.gpu, str(recipe.scheme), kind) != recipe.scheme:
        return None
    weight_only = scheme.model_copy(update={"activations": None})
    for name, other in catalog.schemes().items():
        rule = matrix.rule_for(request.loader, request.gpu, name, kind)
        if other == weight_only != scheme and name in recipe.format.schemes and matrix.runs_well(rule):
            return f"recipe.scheme={name}"
    return None


def _kind_of_layers(recipe: Recipe) -> LayerKind:
    return "experts" if recipe.include_layers == ("experts",) else "dense"


def overrides_to_try(recipe: Recipe) -> tuple[str, ...]:
    """The overrides that have another recipe quantize the same layers as this one, and keep their own schemes."""
    words = []
    for key in ("include_layers", "exclude_layers"):
        if getattr(recipe, key):
            words.append(overrides.for_patterns(key, getattr(recipe, key)))
    if recipe.layers:
        words.append(overrides.for_layers(recipe.layers))
    return tuple(words)


def format_to_try(request: Request, name: str) -> str | None:
    """The recipe.export.format that keeps the named recipe in the request's format, if it can be and needs telling."""
    current = request.recipe.format
    advised = Recipe(**recipes.shipped(name))
    can_search = name == "auto" and current.size_margin
    if (can_search or advised.scheme in current.schemes) and advised.format.export != current.export:
        return current.export
    return None
