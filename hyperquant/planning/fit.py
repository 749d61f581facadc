"""Estimates whether a model fits the GPUs that will serve it, with how long a context, and with how many sequences."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from hyperquant.config.catalog import Gpu
from hyperquant.config.schema import Request
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer

GIB = 2**30
SAFETY_MARGIN = 0.08
"""The share of a GPU that is left alone."""
_USEFUL_CONTEXT = 8192
_RUNTIME_BYTES = GIB
_TOKENS_IN_A_STEP = 8192
_SEQUENCES_IN_A_STEP = 256
_CONTEXT_IF_UNSTATED = 4096
_NEVER_CUT = ("router", "q_a", "kv_a")


@dataclass(frozen=True)
class KvCache:
    """One sequence's cache, on one GPU."""

    windows: Mapping[int | None, float]
    """The bytes for each token, by the most tokens for which they are kept. None is for all."""
    state_bytes: int
    """What Mamba and linear attention keep, whatever the length."""

    def bytes_at(self, context: int) -> int:
        growing = sum(size * min(context, window or context) for window, size in self.windows.items())
        return self.state_bytes + int(growing)


@dataclass(frozen=True)
class Fit:
    """Bytes on each GPU, with one sequence of `context` tokens. What needs an unknown memory is None."""

    context: int
    memory_bytes: int | None
    weights_bytes: int
    kv_cache_bytes: int
    overhead_bytes: int
    margin_bytes: int = 0
    headroom_bytes: int | None = None
    longest_context: int | None = None
    cache_tokens: int | None = None
    sequences: int | None = None
    """These two count what all of the server's GPUs hold together, in sequences of `context` tokens."""

    @property
    def fits(self) -> bool | None:
        return None if self.headroom_bytes is None else self.headroom_bytes >= 0


@dataclass(frozen=True)
class Weights:
    """A model's bytes, by how a server shares them out."""

    total: int
    experts: int
    """Those of the routed experts, which all GPUs share."""
    copied: int
    """Those that every GPU holds whole."""

    @classmethod
    def of(cls, total: int, layers: Iterable[Layer], bytes_of: Callable[[Layer], int]) -> "Weights":
        experts = copied = 0
        for layer in layers:
            if layer.kind == "experts":
                experts += layer.copies * bytes_of(layer)
            elif layer.projection in _NEVER_CUT:
                copied += bytes_of(layer)
        return cls(total, experts, copied)

    def in_a_group(self, tp: int, dp: int) -> int:
        """What one of `dp` groups of `tp` GPUs holds: its share of the experts, and all other layers."""
        return self.total - self.experts + self.experts // dp + (tp - 1) * self.copied


def served_context(model: Checkpoint) -> int | None:
    """The most tokens that an engine lets a sequence have, if the config says.

    vLLM and SGLang agree that a linear or dynamic RoPE stretches that limit, if the config names no original one.
    """
    scaling = model.setting("rope_scaling", "rope_parameters")
    is_stretched = (
        isinstance(scaling, dict)
        and scaling.get("rope_type", scaling.get("type")) in ("linear", "dynamic")
        and "original_max_position_embeddings" not in scaling
    )
    if is_stretched and model.longest_input:
        return model.longest_input
    return int(model.size("max_position_embeddings", "seq_length", "n_positions")) or None


def full_context(model: Checkpoint) -> int:
    """The context of a server that is given none."""
    return served_context(model) or _CONTEXT_IF_UNSTATED


def context_to_fit(request: Request, model: Checkpoint) -> int:
    """The context that must fit when a scheme is chosen for the user."""
    if request.context or request.concurrency:
        return request.context or full_context(model)
    return min(full_context(model), _USEFUL_CONTEXT)


def estimate_fit(
    model: Checkpoint, cache: KvCache, weights_bytes: int, gpu: Gpu, tp: int, context: int | None, dp: int = 1
) -> Fit:
    """Shares out each GPU's memory, for sequences of `context` tokens or else of the model's full length.

    `weights_bytes` is what `tp` GPUs hold together. Each of `dp` such groups serves sequences of its own.
    """
    context = context or full_context(model)
    weights = weights_bytes // tp
    # The runtime itself, a step's activations (about 16 hidden states a token), and its FP32 logits.
    activations = _TOKENS_IN_A_STEP * 16 * 2 * model.size("hidden_size") // tp
    overhead = _RUNTIME_BYTES + activations + _SEQUENCES_IN_A_STEP * 4 * model.size("vocab_size")
    used = cache.bytes_at(context)
    if gpu.memory_gb is None:
        return Fit(context, None, weights, used, overhead)
    memory = int(gpu.memory_gb * GIB * (1 - gpu.reserved_share))
    margin = int(memory * SAFETY_MARGIN)
    free = memory - margin - weights - overhead
    longest = bisect_right(range(1, max(context, full_context(model)) + 1), free, key=cache.bytes_at)
    sequences = max(free, 0) / max(used, 1)
    tokens = dp * int(sequences * context)
    return Fit(context, memory, weights, used, overhead, margin, free - used, longest, tokens, dp * int(sequences))


def kv_cache_of(model: Checkpoint, anatomy: Anatomy, tp: int, in_fp8: bool) -> KvCache:
    """What one sequence keeps on each of `tp` GPUs."""
    value_bytes = 1 if in_fp8 else 2
    windows: dict[int | None, float] = defaultdict(float)
    state_bytes = 0
    for block in range(len(anatomy.blocks)):
        layers = {(layer.role, layer.projection): layer for layer in anatomy.layers_in(block) if layer.in_mixer}
        rows = {projection: layer.rows for (role, projection), layer in layers.items() if role == "attention"}
        if "kv_a" in rows:
            # Latent attention caches one compressed vector, which every GPU holds in full.
            values = rows["kv_a"]
        elif "k" in rows or "qkv" in rows:
            # Beyond one head for each GPU, heads are copied.
            whole = rows["k"] + rows.get("v", rows["k"]) if "k" in rows else _keys_and_values(model, block)
            values = whole // min(tp, model.kv_heads_in(block))
        else:
            values = 0
        if values:
            window = None if _sees_everything(model, block) else model.setting("sliding_window", "attention_chunk_size")
            windows[window] += values * value_bytes
        ratio = (model.compression_ratios[block:] or [0])[0]
        if ratio:
            windows[None] += values * value_bytes / ratio
        if "index_q" in rows:
            # Sparse attention keeps a key of its own: in 16 bits, or in FP8 with a scale.
            key = 2 * rows["index_k"] if "index_k" in rows else model.size("index_head_dim") + 4
            windows[None] += key / (ratio or 1)
        if ("mixer", "input") in layers:
            output = layers.get(("mixer", "output")) or layers["attention", "output"]
            state_bytes += output.columns * _state_bytes_of_a_channel(model) // tp
    return KvCache(windows, state_bytes)


def _keys_and_values(model: Checkpoint, block: int) -> int:
    """How many of a fused layer's outputs are a token's keys and values."""
    head = model.size("head_dim") or model.size("hidden_size") // (model.size("num_attention_heads") or 1)
    return 2 * model.kv_heads_in(block) * head


def _sees_everything(model: Checkpoint, block: int) -> bool:
    if model.compression_ratios:
        return False
    if kinds := model.block_kinds:
        return kinds[block] not in ("sliding_attention", "chunked_attention")
    if model.setting("use_sliding_window") is False or block < model.size("max_window_layers"):
        return True
    period = model.setting("sliding_window_pattern")
    return bool(period and (block + 1) % period == 0)


def _state_bytes_of_a_channel(model: Checkpoint) -> int:
    """Its recurrent state, and the last inputs of its convolution."""
    delta_rule = model.setting("linear_attn_config") or {}
    states = model.setting("mamba_d_state", "state_size", "ssm_state_size", "linear_key_head_dim", "linear_head_dim")
    in_fp32 = delta_rule or model.setting("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    kernel = model.setting("mamba_d_conv", "conv_kernel", "linear_conv_kernel_dim") or 4
    return int((4 if in_fp32 else 2) * (states or delta_rule.get("head_dim", 0)) + 2 * kernel)
