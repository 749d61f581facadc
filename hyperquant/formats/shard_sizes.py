"""Predicts the size of an export that is a folder of safetensors shards."""

from collections.abc import Callable, Mapping

from hyperquant.model.checkpoint import Tensor
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan

_HEADER_BYTES_BESIDE_THE_NAME = 64

StoredAs = Callable[[Layer, str, str], Mapping[str, Tensor]]
"""Given a layer, its scheme and the source's type, a format's tensors for it, by the end of their names."""


def export_bytes(plan: Plan, stored_as: StoredAs) -> int:
    """The size of the export's shards: the source's, with what is written anew in place of what it replaces."""
    source = plan.source
    schemes = plan.selection.stored
    rewritten = set(schemes)
    if plan.anatomy.head and plan.unties_head:
        rewritten.add(plan.anatomy.head)
    replaced = {layer.tensor for layer in rewritten} - {plan.anatomy.embedding}

    total = source.tensor_bytes + source.name_bytes + len(source.tensors) * _HEADER_BYTES_BESIDE_THE_NAME
    stacks = set()
    for layer in plan.anatomy.layers:
        if layer not in rewritten and layer.tensor not in replaced:
            continue
        written = layer_tensors(layer, schemes.get(layer), source.dtype, stored_as)
        if layer.stacked_bias:
            written[layer.bias_name] = Tensor(source.tensors[layer.stacked_bias].dtype, (layer.rows,))
            stacks.add(layer.stacked_bias)
        total += layer.copies * file_bytes(written)
        if layer.is_stacked:
            stacks.add(layer.tensor)
        elif layer.tensor in replaced:
            total -= layer.copies * file_bytes({layer.tensor: source.tensors[layer.tensor]})
    return total - file_bytes({name: source.tensors[name] for name in stacks})


def layer_tensors(layer: Layer, scheme: str | None, dtype: str, stored_as: StoredAs) -> dict[str, Tensor]:
    """The headers of one layer's tensors, by name. With no scheme it stays in `dtype`."""
    if scheme is None:
        return {layer.weight_name: Tensor(dtype, (layer.rows, layer.columns))}
    return {f"{layer.name}.{suffix}": tensor for suffix, tensor in stored_as(layer, scheme, dtype).items()}


def file_bytes(tensors: Mapping[str, Tensor]) -> int:
    """The bytes that these tensors take in safetensors files, with their headers."""
    return sum(tensor.bytes + len(name) + _HEADER_BYTES_BESIDE_THE_NAME for name, tensor in tensors.items())
