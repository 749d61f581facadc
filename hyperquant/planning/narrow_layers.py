"""The layers that a scheme's blocks do not fit. They stay in 16 bits, as in the makers' own FP8 releases."""

from collections.abc import Mapping

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import some
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern
from hyperquant.planning.choices import in_fused_groups, patterns_for
from hyperquant.planning.plan import with_recipe
from hyperquant.planning.rules import misfit
from hyperquant.planning.selection import condensed_layers, weights_in
from hyperquant.planning.source import OpenModel

# Beyond this share of the weights, the export would no longer be the one that was asked for.
_MOST_LEFT = 0.5


def narrow_layers(request: Request, source: Checkpoint, schemes: Mapping[Layer, str]) -> dict[Layer, str]:
    """The layers among `schemes` to leave in 16 bits, each with the reason for it or for a layer fused with it.

    There are none if they would be most of the weights, or if the engine needs one of them quantized. The engine's
    rules then refuse the scheme.
    """
    scheme = str(request.recipe.scheme)
    if not _has_blocks(scheme):
        return {}
    narrow = {}
    for group in in_fused_groups(layer for layer in schemes if schemes[layer] == scheme):
        for layer in condensed_layers(group):
            if reason := misfit(source, layer, scheme, request.tp):
                narrow.update(dict.fromkeys(group, reason))
                break

    engine_names = EngineNames(source, request.loader)
    if weights_in(narrow) > _MOST_LEFT * weights_in(schemes) or any(map(engine_names.needs_quantized, narrow)):
        return {}
    return narrow


def without_narrow_layers(request: Request, model: OpenModel) -> tuple[Request, list[str]]:
    """The request with its narrow layers excluded, and a warning that names them.

    If the recipe gives any of them the scheme by name, it stays as it is and is judged as it is.
    """
    recipe = request.recipe
    if not _has_blocks(recipe.scheme):
        return request, []
    schemes = model.select(recipe)[0].schemes
    narrow = narrow_layers(request, model.source, schemes)
    if not narrow or not model.names.find_all(recipe.layers).isdisjoint(narrow):
        return request, []

    share = weights_in(narrow) / weights_in(schemes)
    kinds = dict.fromkeys(as_pattern(layer.name) for layer in narrow)
    warning = (
        f"{recipe.scheme} does not fit {some(kinds)}: {next(iter(narrow.values()))}. So they stay in 16 bits, which is "
        f"{share:.1%} of the weights. To quantize them, give them a scheme such as ptpc_fp8 in recipe.layers."
    )
    excluded = (*recipe.exclude_layers, *patterns_for(model.names, in_fused_groups(narrow)))
    return with_recipe(request, exclude_layers=excluded), [warning]


def _has_blocks(scheme: str | None) -> bool:
    return scheme in catalog.schemes() and catalog.schemes()[scheme].rows_per_scale > 1
