"""The summary of a model in safetensors, whether it is Quark's export, another tool's, or not quantized."""

from collections import Counter

from hyperquant.core.errors import RequestError
from hyperquant.formats.quark.declaration import QuarkConfig, name_of, scheme_of
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.formats.summary import Summary, in_groups
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import declaration, expanded
from hyperquant.model.locate import open_as_stored
from hyperquant.schemes.storage import WEIGHT_SCALES


def summarize(name: str) -> Summary:
    """Describes the model in this folder or hub repository, from its config and its tensors' headers."""
    model = open_as_stored(name)
    parameters = _parameters(model)
    architectures = model.config.get("architectures") or [model.model_type]
    size_bytes = model.tensor_bytes
    if model.folder:
        size_bytes = model.bytes_on_disk()
    metadata = dict(model.config)
    metadata.pop("quantization_config", None)
    return Summary(
        name=model.name,
        format="safetensors",
        architecture=architectures[0],
        parameters=parameters,
        layers=model.block_count,
        context=model.setting("max_position_embeddings", "n_positions"),
        embedding_size=model.setting("hidden_size", "n_embd"),
        vocabulary_size=model.setting("vocab_size"),
        quantization=_quantization(model),
        bits_per_weight=round(8 * model.tensor_bytes / (parameters or 1), 2),
        size_bytes=size_bytes,
        metadata=metadata,
        tensors=in_groups((key, tensor.dtype, tensor.shape, tensor.bytes) for key, tensor in model.tensors.items()),
    )


def _parameters(model: Checkpoint) -> int:
    try:
        return expanded(model).parameters
    except RequestError:  # A model that cannot be a source is described all the same.
        return unpacked(model).parameters


def _quantization(model: Checkpoint) -> str | None:
    config = declaration(model)
    if not isinstance(config, dict):
        return None
    if config.get("quant_method") != "quark":
        return str(config.get("quant_method"))

    declared = QuarkConfig(config)
    layers_by_scheme = Counter[str]()
    for name in model.tensors:
        layer, _, suffix = name.rpartition(".")
        if suffix in WEIGHT_SCALES:
            layers_by_scheme[name_of(scheme_of(declared.layer_config(layer))) or "another scheme"] += 1
    parts = [f"{scheme} in {count} layers" for scheme, count in layers_by_scheme.most_common()]
    if config.get("export", {}).get("kv_cache_group"):
        parts.append("an FP8 KV cache")
    parts += sorted(declared.algorithms)
    return f"Quark: {', '.join(parts)}"
