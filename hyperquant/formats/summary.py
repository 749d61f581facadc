"""What `hyperquant inspect` reports about a model, whether it is our export, another tool's, or not quantized."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hyperquant.config.catalog import name_of
from hyperquant.core.errors import RequestError
from hyperquant.formats.quantization_config import QuantizationConfig, unpacked
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import declaration, expanded
from hyperquant.model.names import as_pattern
from hyperquant.model.storage import WEIGHT_SCALES


@dataclass(frozen=True)
class TensorGroup:
    """Tensors whose names differ only in their numbers, and that have one type and shape."""

    pattern: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    bytes: int


@dataclass(frozen=True)
class Summary:
    """A model, as far as its headers tell. What they do not state is None."""

    name: str
    format: str
    architecture: str | None
    parameters: int
    layers: int | None
    context: int | None
    embedding_size: int | None
    vocabulary_size: int | None
    quantization: str | None
    bits_per_weight: float
    size_bytes: int
    metadata: dict[str, Any]
    tensors: tuple[TensorGroup, ...]


def in_groups(tensors: Iterable[tuple[str, str, tuple[int, ...], int]]) -> tuple[TensorGroup, ...]:
    """Groups tensors, each given as its name, type, shape and bytes."""
    counts = Counter((as_pattern(name), dtype, shape, size) for name, dtype, shape, size in tensors)
    groups = []
    for (pattern, dtype, shape, size), count in sorted(counts.items()):
        groups.append(TensorGroup(pattern, dtype, shape, count, count * size))
    return tuple(groups)


def summarize(model: Checkpoint, declared: QuantizationConfig | None) -> Summary:
    """Describes the model from its config and its tensors' headers. `declared` is None unless its format is ours."""
    try:
        parameters = expanded(model).parameters
    except RequestError:  # A model that cannot be a source is described all the same.
        parameters = unpacked(model, declared).parameters
    architectures = model.config.get("architectures") or [model.model_type]
    return Summary(
        name=model.name,
        format="safetensors",
        architecture=architectures[0],
        parameters=parameters,
        layers=model.block_count,
        context=model.setting("max_position_embeddings", "n_positions"),
        embedding_size=model.setting("hidden_size", "n_embd"),
        vocabulary_size=model.setting("vocab_size"),
        quantization=_quantization(model, declared),
        bits_per_weight=round(8 * model.tensor_bytes / (parameters or 1), 2),
        size_bytes=model.bytes_on_disk() if model.folder else model.tensor_bytes,
        metadata={key: value for key, value in model.config.items() if key != "quantization_config"},
        tensors=in_groups((key, tensor.dtype, tensor.shape, tensor.bytes) for key, tensor in model.tensors.items()),
    )


def _quantization(model: Checkpoint, declared: QuantizationConfig | None) -> str | None:
    config = declaration(model)
    if not isinstance(config, dict):
        return None
    if declared is None:
        return str(config.get("quant_method"))

    layers_by_scheme = Counter[str]()
    for name in model.tensors:
        layer, _, suffix = name.rpartition(".")
        if suffix in WEIGHT_SCALES:
            layers_by_scheme[name_of(declared.layer_scheme(layer)) or "another scheme"] += 1
    parts = [f"{scheme} in {count} layers" for scheme, count in layers_by_scheme.most_common()]
    if declared.has_kv_cache:
        parts.append("an FP8 KV cache")
    parts += sorted(declared.algorithms)
    return f"{declared.title}: {', '.join(parts)}"
