"""Predicts the size of a Quark checkpoint, and of one layer in it."""

from functools import partial

from hyperquant.config import catalog
from hyperquant.formats import shard_sizes
from hyperquant.model.checkpoint import Tensor
from hyperquant.model.layer import Layer
from hyperquant.planning.online_rotation import SIZE, is_mxfp4
from hyperquant.planning.plan import Plan
from hyperquant.schemes.storage import INPUT_ROTATION, is_written, scale_suffix, stored_tensors


def export_bytes(plan: Plan) -> int:
    """The size of the export's shards."""
    return shard_sizes.export_bytes(plan, partial(stored_as, plan))


def layer_bytes(plan: Plan, layer: Layer, scheme: str | None) -> int:
    """The share in that of the layer, and of all that it stands for. With no scheme it stays in the source's type."""
    tensors = shard_sizes.layer_tensors(layer, scheme, plan.source.dtype, partial(stored_as, plan))
    return layer.copies * shard_sizes.file_bytes(tensors)


def stored_as(plan: Plan, layer: Layer, scheme_name: str, dtype: str) -> dict[str, Tensor]:
    """The headers of the tensors that we write for the layer, by the end of their names."""
    scheme = catalog.schemes()[scheme_name]
    scale_name = scale_suffix(scheme, catalog.engine(plan.request.engine))
    tensors = stored_tensors(scheme, layer.rows, layer.columns, dtype, scale_name)
    if layer in plan.rotated_inputs and is_mxfp4(scheme_name):
        tensors[INPUT_ROTATION] = Tensor("I8", (SIZE, SIZE))
    return {suffix: tensor for suffix, tensor in tensors.items() if is_written(layer, scheme, suffix)}
