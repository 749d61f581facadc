"""How an engine holds a model's FP8 KV cache: with the export's scales, with none, or not at all."""

from dataclasses import replace

from hyperquant.config.catalog import Engine
from hyperquant.config.schema import Recipe, Request
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.architecture import can_be_run
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import reads_kv_scales
from hyperquant.model.family import family_of
from hyperquant.planning.plan import with_recipe
from hyperquant.planning.selection import Selection

_INSTEAD = "So the export has none, and gets the cache that the engine gives this model by default."


def without_unread_kv_scales(request: Request, model: Checkpoint, anatomy: Anatomy) -> tuple[Request, list[str]]:
    """The request without its KV cache, and a warning, if the engine reads no scales for this model's attention.

    A recipe that names the layers itself, or that quantizes attention too, stays as it is and is judged as it is.
    """
    recipe, engine = request.recipe, request.loader
    if not recipe.kv_cache or recipe.attention or recipe.template.kv_layers or _needs_no_scales(anatomy, engine):
        return request, []
    reason = _why_unread(model, anatomy, request)
    if reason is None:
        return request, []
    return with_recipe(request, kv_cache=None), [f"recipe.kv_cache is left out: {reason}. {_INSTEAD}"]


def as_the_engine_caches(selection: Selection, recipe: Recipe, anatomy: Anatomy, engine: Engine) -> Selection:
    """The selection with KV-cache scales only where the engine reads them.

    Where q, k and v are one layer, the engines still read the scales under the names of a k and a v layer.
    """
    if not engine.kv_projections:
        return selection
    if _needs_no_scales(anatomy, engine) and not (recipe.attention or recipe.template.kv_layers):
        return replace(selection, kv_layers=(), unscaled_cache=selection.kv_layers)
    kv_layers = []
    for layer in selection.kv_layers:
        kv_layers += anatomy.keys_and_values_in(layer) or [layer]
    return replace(selection, kv_layers=tuple(kv_layers))


def _needs_no_scales(anatomy: Anatomy, engine: Engine) -> bool:
    """Latent attention caches what comes out of a norm, which the engines hold in FP8 as it is."""
    is_latent = any(layer.projection == "kv_a" for layer in anatomy.layers)
    return engine.scales_its_cache or (is_latent and bool(engine.kv_projections))


def _why_unread(model: Checkpoint, anatomy: Anatomy, request: Request) -> str | None:
    engine = request.loader
    projections = {layer.projection for layer in anatomy.layers if layer.is_dense}
    if "k" not in projections and not (anatomy.family and anatomy.family.qkv_in_order):
        if "kv_a" in projections and "kv_b" not in projections:
            return "this model's attention caches one vector as both key and value, for which no engine reads a scale"
        if engine.kv_projections and "qkv" in projections:
            return f"{engine.title} reads no KV-cache scales on a layer that holds q, k and v together"
    if not reads_kv_scales(model, engine):
        if model.blocks_sharing_kv:
            return f"{engine.title} reads no KV-cache scales in the blocks that use an earlier block's keys and values"
        if model.family and family_of(model.model_type):
            return f"{engine.title} reads no KV-cache scales for {model.full_type}"
        return f"{engine.title} is not known to read KV-cache scales for {model.full_type}"
    if not can_be_run(model, request.trust_remote_code):
        return "its scales need calibration, and this model cannot be run"
    return None
