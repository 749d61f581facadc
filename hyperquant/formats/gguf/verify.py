"""A GGUF file holds its 16-bit source's tensors and metadata, and its weights are near the source's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy

from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.findings import REQUANTIZE, Verification
from hyperquant.formats.gguf.file import open_gguf

_WEIGHTS_AT_ONCE = 1 << 18
_SET_BY_QUANTIZING = ("GGUF.", "general.file_type", "general.quantization_version", "quantize.", "split.")
# Unrelated weights score 1.4.
_MOST_ERROR = 0.95


def check_tensors(export: Path, source: Path, wanted_types: Mapping[str, str]) -> Verification:
    """Compares the GGUF file `export` with its 16-bit GGUF `source`, and returns the faults and each layer's error.

    `wanted_types` gives the type that the recipe asks for, by the tensor's name. Other tensors may have any type.
    """
    try:
        export_file = open_gguf(export)
        source_file = open_gguf(source)
    except RequestError as error:
        return Verification(error.problems, {})

    faults = []
    for key, field in source_file.fields.items():
        if not key.startswith(_SET_BY_QUANTIZING) and _bytes(field) != _bytes(export_file.fields.get(key)):
            faults.append(Problem(key, "This metadata differs from the source's.", REQUANTIZE))

    tensors = {tensor.name: tensor for tensor in export_file.tensors}
    errors = {}
    for original in source_file.tensors:
        name = original.name
        tensor = tensors.get(name)
        if tensor is None or tensor.n_elements != original.n_elements:
            message = "The source has this tensor, but it is missing or of another size."
            faults.append(Problem(name, message, REQUANTIZE))
        elif name in wanted_types and tensor.tensor_type.name != wanted_types[name]:
            message = f"It is {tensor.tensor_type.name}, but the recipe asks for {wanted_types[name]}."
            faults.append(Problem(name, message, REQUANTIZE))
        elif tensor.tensor_type == original.tensor_type:
            # llama-quantize drops a first axis of length 1, as in the norm of a Mamba that has one group.
            if not numpy.array_equal(tensor.data.ravel().view(numpy.uint8), original.data.ravel().view(numpy.uint8)):
                faults.append(Problem(name, "It is not quantized, yet it differs from the source's.", REQUANTIZE))
            elif not _is_finite(tensor):
                faults.append(Problem(name, "It holds NaN or infinite values, as the source does.", "Mend the source."))
        else:
            moved = _relative_error(tensor, original)
            errors[name.removesuffix(".weight")] = moved
            if math.isnan(moved) or moved >= _error_limit(tensor):
                message = f"It is further from the source than rounding explains (relative error {moved:.2f})."
                faults.append(Problem(name, message, REQUANTIZE))
    return Verification(tuple(faults), errors)


def _bytes(field: Any) -> bytes | None:
    if field is None:
        return None
    return b"".join(field.parts[index].tobytes() for index in field.data)


def _is_finite(tensor: Any) -> bool:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    step = max(1, _WEIGHTS_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        if not numpy.isfinite(gguf.dequantize(rows[start : start + step], tensor.tensor_type)).all():
            return False
    return True


def _error_limit(tensor: Any) -> float:
    """Each bit halves the error; an importance matrix gives up some of that on purpose."""
    bits_per_weight = min(8, 8 * tensor.n_bytes / tensor.n_elements)
    limit: float = 8 * 2**-bits_per_weight
    return min(_MOST_ERROR, limit)


def _relative_error(tensor: Any, original: Any) -> float:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    original_rows = original.data.reshape(-1, original.data.shape[-1])
    step = max(1, _WEIGHTS_AT_ONCE // int(original.shape[0]))
    squared_error = 0.0
    squared_source = 0.0
    for start in range(0, len(rows), step):
        before = gguf.dequantize(original_rows[start : start + step], original.tensor_type).ravel()
        moved = _decoded(rows[start : start + step], tensor.tensor_type).ravel() - before
        squared_error += float(numpy.square(moved).sum())
        squared_source += float(numpy.square(before).sum())
    return math.sqrt(squared_error / (squared_source or 1))


def _decoded(rows: Any, kind: Any) -> Any:
    if kind.name != "Q1_0":
        return gguf.dequantize(rows, kind)
    # The gguf package has no decoder for this: an FP16 scale, then a sign bit for each of 128 weights.
    blocks = numpy.ascontiguousarray(rows).reshape(-1, 18)
    signs = numpy.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * numpy.float32(2) - 1
    return signs * blocks[:, :2].copy().view(numpy.float16)
