"""Which layers' inputs the target engine can rotate as it runs."""

from collections.abc import Mapping
from itertools import chain

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import some
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern
from hyperquant.planning import matrix
from hyperquant.planning.choices import in_fused_groups

SIZE = 32
"""The channels that turn together: one group of MXFP4. vLLM has a fused kernel for this size."""


def rotatable_layers(request: Request, source: Checkpoint, schemes: Mapping[Layer, str]) -> frozenset[Layer]:
    """Those among the layers in `schemes` that load with a rotation, on the request's engine and GPU."""
    engine = request.loader
    if not matrix.runs_well(matrix.first_match(engine.online_rotation, request.gpu)):
        return frozenset()
    engine_names = EngineNames(source, engine)
    able = {layer for layer, scheme in schemes.items() if is_mxfp4(scheme) and takes_rotation(layer, engine_names)}
    return frozenset(chain.from_iterable(filter(able.issuperset, in_fused_groups(schemes))))


def is_mxfp4(scheme_name: str | None) -> bool:
    """Whether the weights of this scheme are MXFP4, whatever its activations are."""
    scheme = catalog.schemes().get(str(scheme_name))
    return scheme is not None and (scheme.weights, scheme.scale) == ("fp4", "e8m0")


def takes_rotation(layer: Layer, engine_names: EngineNames) -> bool:
    """Whether the engine would find this layer's rotation, and apply it.

    It may make a shared expert one more routed expert, and it folds latent attention's kv_b into other products. It
    cuts and joins a mixer's weights by code of their own.
    """
    if layer.role not in ("attention", "mlp") or layer.projection in ("kv_b", "other"):
        return False
    return engine_names.finds_rotation(layer)


def notes(name: str, request: Request, schemes: Mapping[Layer, str], rotated: frozenset[Layer]) -> list[str]:
    """What to tell the user about the algorithm `name`, which will rotate these layers."""
    if not request.recipe.format.online_rotation:
        return [f"{name} is left out, since hyperquant does not write it in {request.recipe.format.title}."]
    engine = request.loader
    rule = matrix.first_match(engine.online_rotation, request.gpu)
    if not matrix.runs_well(rule):
        return [f"{name} is left out, since {engine.title} does not run it on {request.gpu.name}: {rule.why}."]
    if not rotated:
        return [f"{name} is left out, since {engine.title} takes it only for attention and dense MLPs in MXFP4."]

    sentences = [f"Wherever {name} is used, {rule.why}."] if rule.why else []
    unrotated = [layer for layer, scheme in schemes.items() if is_mxfp4(scheme) and layer not in rotated]
    left_out = dict.fromkeys(as_pattern(layer.name) for layer in unrotated)
    if left_out:
        sentences.append(f"{name} leaves out {some(left_out, 2)}, which {engine.title} does not load with it.")
    return sentences
