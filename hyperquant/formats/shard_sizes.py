"""Predicts the size of an export that is a folder of safetensors shards."""

from collections.abc import Callable, Mapping

from hyperquant.model.checkpoint import Tensor
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan

_HEADER_BYTES_BESIDE_THE_NAME = 64

StoredAs = Callable[[Layer, str, str], Mapping[str, Tensor]]
"""Given a layer, its scheme and the source's type, a format's tensors for it, by the end of their names."""


def export_tensors(plan: Plan, stored_as: StoredAs) -> dict[str, Tensor]:
    """The headers of all tensors that the export will hold, by name."""
    schemes = plan.selection.schemes
    replaced = {layer.tensor for layer in schemes} - {plan.anatomy.embedding}
    tensors = {name: tensor for name, tensor in plan.source.tensors.items() if name not in replaced}
    for layer in plan.anatomy.layers:
        if layer.stacked_bias and layer.tensor in replaced:
            tensors.pop(layer.stacked_bias, None)
            tensors[layer.bias_name] = Tensor(plan.source.tensors[layer.stacked_bias].dtype, (layer.rows,))
        if layer in schemes or layer.tensor in replaced or (layer.role == "head" and plan.unties_head):
            tensors.update(layer_tensors(layer, schemes.get(layer), plan.source.dtype, stored_as))
    return tensors


def layer_tensors(layer: Layer, scheme: str | None, dtype: str, stored_as: StoredAs) -> dict[str, Tensor]:
    """The headers of one layer's tensors, by name. With no scheme it stays in `dtype`."""
    if scheme is None:
        return {layer.weight_name: Tensor(dtype, (layer.rows, layer.columns))}
    return {f"{layer.name}.{suffix}": tensor for suffix, tensor in stored_as(layer, scheme, dtype).items()}


def file_bytes(tensors: Mapping[str, Tensor]) -> int:
    """The bytes that these tensors take in safetensors files, with their headers."""
    total = 0
    for name, tensor in tensors.items():
        total += tensor.bytes + len(name) + _HEADER_BYTES_BESIDE_THE_NAME
    return total
