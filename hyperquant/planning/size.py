"""Predicts the size of an export."""

from collections.abc import Mapping

from hyperquant.config import catalog
from hyperquant.model.anatomy import Anatomy, Layer
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.schemes.storage import is_written, stored_tensors

_HEADER_BYTES_BESIDE_THE_NAME = 64


def export_tensors(
    source: Checkpoint, anatomy: Anatomy, schemes: Mapping[Layer, str], unties_head: bool = False
) -> dict[str, Tensor]:
    replaced = {layer.tensor for layer in schemes} - {anatomy.embedding}
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in replaced}
    for layer in anatomy.layers:
        if layer in schemes or layer.tensor in replaced or (layer.role == "head" and unties_head):
            tensors |= _layer_tensors(layer, schemes.get(layer), source.dtype)
    return tensors


def file_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.bytes + len(name) + _HEADER_BYTES_BESIDE_THE_NAME for name, tensor in tensors.items())


def onnx_bytes(source: Checkpoint, anatomy: Anatomy, schemes: Mapping[Layer, str]) -> int:
    """What is not quantized is FP32, and a tied head is a second copy."""
    quantized = sum(layer.rows * layer.columns for layer in schemes)
    head = anatomy.head.rows * anatomy.head.columns if anatomy.head and anatomy.head_is_embedding else 0
    return quantized + 4 * (source.parameters + head - quantized)


def layer_bytes(layer: Layer, scheme: str | None, dtype: str) -> int:
    return file_bytes(_layer_tensors(layer, scheme, dtype))


def _layer_tensors(layer: Layer, name: str | None, dtype: str) -> dict[str, Tensor]:
    if name is None:
        return {f"{layer.name}.weight": Tensor(dtype, (layer.rows, layer.columns))}
    if name == "nf4":
        return _in_nf4(f"{layer.name}.weight", layer.rows * layer.columns)
    scheme = catalog.schemes()[name]
    stored = stored_tensors(scheme, layer.rows, layer.columns, dtype)
    return {f"{layer.name}.{key}": tensor for key, tensor in stored.items() if is_written(layer, scheme, key)}


def _in_nf4(name: str, weights: int) -> dict[str, Tensor]:
    """Blocks of 64 have a scale of one byte, and 256 of those share another. Each layer has both code books."""
    blocks = -(-weights // 64)
    in_bytes = {"": weights // 2, ".absmax": blocks, ".nested_absmax": 4 * -(-blocks // 256), ".quant_map": 64}
    in_bytes |= {".nested_quant_map": 1024, ".quant_state.bitsandbytes__nf4": 170}
    return {name + part: Tensor("U8", (count,)) for part, count in in_bytes.items()}


def unties_head(
    source: Checkpoint, anatomy: Anatomy, algorithms: tuple[str, ...], schemes: Mapping[Layer, str]
) -> bool:
    changes_head = "rotation" in algorithms or anatomy.head in schemes
    return changes_head and (anatomy.head_is_embedding or source.is_tied)
