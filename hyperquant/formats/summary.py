"""What `inspect` reports about a safetensors model or a GGUF file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperquant.formats.gguf.file import open_gguf
from hyperquant.formats.quark.declaration import Declaration, name_of, scheme_of
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.model.anatomy import as_pattern
from hyperquant.model.checkpoint import Checkpoint

_LONGEST_LIST_SHOWN = 16


@dataclass(frozen=True)
class TensorGroup:
    pattern: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    bytes: int


@dataclass(frozen=True)
class Summary:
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


def summarize(model: Checkpoint) -> Summary:
    parameters = unpacked(model).parameters
    return Summary(
        name=model.name,
        format="safetensors",
        architecture=next(iter(model.config.get("architectures") or ()), model.model_type),
        parameters=parameters,
        layers=model.setting("num_hidden_layers", "n_layer"),
        context=model.setting("max_position_embeddings", "n_positions"),
        embedding_size=model.setting("hidden_size", "n_embd"),
        vocabulary_size=model.setting("vocab_size"),
        quantization=_quantization(model),
        bits_per_weight=round(8 * model.tensor_bytes / (parameters or 1), 2),
        size_bytes=model.bytes_on_disk() if model.folder else model.tensor_bytes,
        metadata={key: value for key, value in model.config.items() if key != "quantization_config"},
        tensors=_grouped((name, t.dtype, t.shape, t.bytes) for name, t in model.tensors.items()),
    )


def summarize_gguf(path: Path) -> Summary:
    import gguf

    reader = open_gguf(path)
    lengths = {key: len(field.data) for key, field in reader.fields.items()}
    metadata: dict[str, Any] = {
        key: field.contents() if lengths[key] <= _LONGEST_LIST_SHOWN else f"{lengths[key]:,} items"
        for key, field in reader.fields.items()
    }
    architecture = metadata.get("general.architecture")
    parameters = sum(int(tensor.n_elements) for tensor in reader.tensors)
    bytes_by_type = Counter[str]()
    for tensor in reader.tensors:
        bytes_by_type[tensor.tensor_type.name] += int(tensor.n_bytes)
    file_types = {kind.value: kind.name.removeprefix("MOSTLY_").removeprefix("ALL_") for kind in gguf.LlamaFileType}
    return Summary(
        name=str(path),
        format="gguf",
        architecture=architecture,
        parameters=parameters,
        layers=metadata.get(f"{architecture}.block_count"),
        context=metadata.get(f"{architecture}.context_length"),
        embedding_size=metadata.get(f"{architecture}.embedding_length"),
        vocabulary_size=metadata.get(f"{architecture}.vocab_size", lengths.get("tokenizer.ggml.tokens")),
        quantization=file_types.get(metadata.get("general.file_type", -1), ", ".join(bytes_by_type)),
        bits_per_weight=round(8 * bytes_by_type.total() / (parameters or 1), 2),
        size_bytes=path.stat().st_size,
        metadata=metadata,
        # GGUF lists the fastest axis first.
        tensors=_grouped(
            (t.name, t.tensor_type.name, tuple(map(int, t.shape[::-1])), int(t.n_bytes)) for t in reader.tensors
        ),
    )


def _grouped(tensors: Iterable[tuple[str, str, tuple[int, ...], int]]) -> tuple[TensorGroup, ...]:
    counts = Counter((as_pattern(name), dtype, shape, size) for name, dtype, shape, size in tensors)
    return tuple(
        TensorGroup(name, dtype, shape, n, n * size) for (name, dtype, shape, size), n in sorted(counts.items())
    )


def _quantization(model: Checkpoint) -> str | None:
    config = model.config.get("quantization_config")
    if not config or config.get("quant_method") != "quark":
        return config and str(config.get("quant_method"))
    declared = Declaration(config)
    layers = (name.removesuffix(".weight_scale") for name in model.tensors if name.endswith(".weight_scale"))
    schemes = Counter(name_of(scheme_of(declared.layer_config(layer))) or "another scheme" for layer in layers)
    parts = [f"{name} in {count} layers" for name, count in schemes.most_common()]
    parts += ["an FP8 KV cache"] * bool(config.get("export", {}).get("kv_cache_group")) + sorted(declared.algorithms)
    return f"Quark: {', '.join(parts)}"
