"""Predicts the tensors of a layer in a Quark checkpoint."""

from hyperquant.config import catalog
from hyperquant.model.checkpoint import Tensor
from hyperquant.model.layer import Layer
from hyperquant.planning.online_rotation import SIZE, is_mxfp4
from hyperquant.planning.plan import Plan
from hyperquant.schemes.storage import INPUT_ROTATION, is_written, scale_suffix, stored_tensors


def stored_as(plan: Plan, layer: Layer, scheme_name: str, dtype: str) -> dict[str, Tensor]:
    """The headers of the tensors that we write for the layer, by the end of their names."""
    scheme = catalog.schemes()[scheme_name]
    scale_name = scale_suffix(scheme, catalog.engine(plan.request.engine))
    tensors = stored_tensors(scheme, layer.rows, layer.columns, dtype, scale_name)
    if layer in plan.rotated_inputs and is_mxfp4(scheme_name):
        tensors[INPUT_ROTATION] = Tensor("I8", (SIZE, SIZE))
    return {suffix: tensor for suffix, tensor in tensors.items() if is_written(layer, scheme, suffix)}
