"""Whether an engine can be given scales for a model's KV cache."""

from dataclasses import replace

from hyperquant.config.catalog import Engine
from hyperquant.config.schema import Recipe
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import reads_kv_scales
from hyperquant.model.family import family_of
from hyperquant.planning.selection import Selection

_INSTEAD = (
    "So the export has none, and it is measured and served with the cache that the engine gives this model by default."
)


def without_unread_kv_scales(
    recipe: Recipe, model: Checkpoint, anatomy: Anatomy, engine: Engine
) -> tuple[Recipe, list[str]]:
    """The recipe without its KV cache, and a warning, if the engine reads no scales for this model's attention.

    A recipe that names the layers itself, or that quantizes attention too, stays as it is and is judged as it is.
    """
    if not recipe.kv_cache or recipe.attention or recipe.template.kv_layers:
        return recipe, []
    reason = _why_unread(anatomy, engine)
    if reason is None and not reads_kv_scales(model, engine):
        reason = _why_not_for(model, engine)
    if reason is None:
        return recipe, []
    return recipe.model_copy(update={"kv_cache": None}), [f"recipe.kv_cache is left out: {reason}. {_INSTEAD}"]


def with_split_kv_layers(selection: Selection, anatomy: Anatomy, engine: Engine) -> Selection:
    """Where q, k and v are one layer, the engines still read the scales under the names of a k and a v layer."""
    if not engine.kv_projections:
        return selection
    kv_layers = []
    for layer in selection.kv_layers:
        kv_layers += anatomy.keys_and_values_in(layer) or [layer]
    return replace(selection, kv_layers=tuple(kv_layers))


def _why_not_for(model: Checkpoint, engine: Engine) -> str:
    if model.blocks_sharing_kv:
        return f"{engine.title} reads no KV-cache scales in the blocks that use an earlier block's keys and values"
    if model.family and family_of(model.model_type):
        return f"{engine.title} reads no KV-cache scales for {model.full_type}"
    return f"{engine.title} is not known to read KV-cache scales for {model.full_type}"


def _why_unread(anatomy: Anatomy, engine: Engine) -> str | None:
    family = anatomy.family
    projections = {layer.projection for layer in anatomy.layers if layer.is_dense}
    if "k" in projections or (family and family.qkv_in_order):
        return None
    if "kv_a" in projections and "kv_b" not in projections:
        return "this model's attention caches one vector as both key and value, for which no engine reads a scale"
    if engine.kv_projections and "kv_b" in projections:
        return f"{engine.title} reads no KV-cache scales for latent attention"
    if engine.kv_projections and "qkv" in projections:
        return f"{engine.title} reads no KV-cache scales on a layer that holds q, k and v together"
    return None
