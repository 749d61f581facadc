"""Settles what config/bases.py cannot: whether the model that replaced a recipe's adapter is a copy of it."""

from contextlib import suppress
from dataclasses import replace

from hyperquant.config.bases import Base
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.errors import RequestError
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.identity import checksums, model_digest
from hyperquant.model.locate import is_hub_id, open_as_stored


def with_base_of_a_copy(request: Request) -> Request:
    """Returns the request with its dropped base again, if its model has the digest of that base's adapter."""
    base = request.dropped_base
    if base is None or not _is_a_copy(request.recipe, base):
        return request
    recipe = request.recipe
    if recipe.base_revision or "recipe.base_revision" in request.overridden:
        base = replace(base, revision=recipe.base_revision)
    keys: dict[str, object] = {"base_model": base.name, "base_revision": base.revision}
    if recipe.digests is not None:
        keys["digests"] = recipe.digests.model_copy(update={"base_model": base.digest})
    return request.model_copy(update={"recipe": recipe.model_copy(update=keys), "dropped_base": None})


def dropped_base_warning(base: Base, source: Checkpoint) -> str:
    """Says that the recipe's base is not used for this source, and which one is."""
    keys = []
    if base.name:
        keys.append(f"recipe.base_model={base.name}")
    if base.revision:
        keys.append(f"recipe.base_revision={base.revision}")
    words = " ".join(keys)
    start = f"The recipe's base ({words}) is for another adapter, so it is not used."
    if source.merge is None:
        return f"{start} {source.name} is a whole model, and needs none."
    return (
        f"{start} {source.name} is merged into {source.merge.base.name}, which it names itself. "
        "To use the recipe's base, add those words to the command."
    )


def _is_a_copy(recipe: Recipe, base: Base) -> bool:
    if not base.adapter_digest or not recipe.model or is_hub_id(recipe.model):
        return False
    # The plan itself reports a model that cannot be read.
    with suppress(RequestError):
        model = open_as_stored(recipe.model)
        return model.is_adapter and model_digest(checksums(model)) == base.adapter_digest
    return False
