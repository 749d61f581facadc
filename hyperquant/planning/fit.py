"""Estimates whether a model fits the GPUs that will serve it, and with how long a context."""

from bisect import bisect_right
from dataclasses import dataclass

from hyperquant.config.catalog import Gpu
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint

GIB = 2**30
SAFETY_MARGIN = 0.08
"""The share of a GPU that is left alone."""
_USEFUL_CONTEXT = 8192
_RUNTIME_BYTES = GIB
_TOKENS_IN_A_STEP = 8192
_SEQUENCES_IN_A_STEP = 256
_CONTEXT_IF_UNSTATED = 4096


@dataclass(frozen=True)
class KvCache:
    """One sequence's cache, on one GPU."""

    bytes_per_token_and_layer: int
    windows: tuple[int | None, ...]
    """For each attention layer, the most tokens that it keeps."""
    state_bytes: int
    """What Mamba layers keep, whatever the length."""

    def bytes_at(self, context: int) -> int:
        tokens = sum(min(context, window or context) for window in self.windows)
        return self.state_bytes + tokens * self.bytes_per_token_and_layer


@dataclass(frozen=True)
class Fit:
    """Bytes on each GPU, with one sequence of `context` tokens. Without a memory figure, three are None."""

    context: int
    memory_bytes: int | None
    weights_bytes: int
    kv_cache_bytes: int
    overhead_bytes: int
    margin_bytes: int
    headroom_bytes: int | None
    longest_context: int | None

    @property
    def fits(self) -> bool | None:
        if self.headroom_bytes is None:
            return None
        return self.headroom_bytes >= 0


def full_context(model: Checkpoint) -> int:
    """The most tokens that the model takes."""
    return int(model.setting("max_position_embeddings", "seq_length", "n_positions") or _CONTEXT_IF_UNSTATED)


def useful_context(model: Checkpoint) -> int:
    """The context that must fit when a scheme is chosen for the user."""
    return min(full_context(model), _USEFUL_CONTEXT)


def estimate_fit(model: Checkpoint, cache: KvCache, weights_bytes: int, gpu: Gpu, tp: int, context: int | None) -> Fit:
    """Shares out each GPU's memory, for one sequence of `context` tokens or else of the model's full length."""
    context = context or full_context(model)
    weights = weights_bytes // tp
    # The runtime itself, a step's activations (about 16 hidden states a token), and its FP32 logits.
    activations = _TOKENS_IN_A_STEP * 16 * 2 * (model.setting("hidden_size") or 0) // tp
    overhead = _RUNTIME_BYTES + activations + _SEQUENCES_IN_A_STEP * 4 * (model.setting("vocab_size") or 0)
    if gpu.memory_gb is None:
        return Fit(context, None, weights, cache.bytes_at(context), overhead, 0, None, None)
    memory = int(gpu.memory_gb * GIB * (1 - gpu.reserved_share))
    margin = int(memory * SAFETY_MARGIN)
    free = memory - margin - weights - overhead
    longest = bisect_right(range(1, max(context, full_context(model)) + 1), free, key=cache.bytes_at)
    used = cache.bytes_at(context)
    return Fit(context, memory, weights, used, overhead, margin, free - used, longest)


def kv_cache_of(model: Checkpoint, anatomy: Anatomy, tp: int, in_fp8: bool) -> KvCache:
    """What one sequence keeps on each of `tp` GPUs."""
    attending = set()
    for layer in anatomy.layers:
        if layer.block is not None and layer.projection in ("k", "qkv", "kv_a"):
            attending.add(layer.block)
    windows = tuple(_window(model, block) for block in sorted(attending))
    bytes_per_value = 1 if in_fp8 else 2
    state_bytes = anatomy.blocks_with_state * _mamba_state_bytes(model) // tp
    return KvCache(_values_per_token(model, tp) * bytes_per_value, windows, state_bytes)


def _values_per_token(model: Checkpoint, tp: int) -> int:
    rank = model.setting("kv_lora_rank")
    if rank:
        # Latent attention caches one compressed vector, which every GPU holds in full.
        return int(rank + (model.setting("qk_rope_head_dim") or 0))
    heads = model.setting("num_attention_heads") or 1
    kv_heads = model.setting("num_key_value_heads") or heads
    if model.setting("multi_query"):
        kv_heads = 1
    head_width = model.setting("head_dim") or (model.setting("hidden_size") or 0) // heads
    return int(2 * max(1, kv_heads // tp) * head_width)


def _window(model: Checkpoint, block: int) -> int | None:
    if _sees_everything(model, block):
        return None
    window: int | None = model.setting("sliding_window", "attention_chunk_size")
    return window


def _sees_everything(model: Checkpoint, block: int) -> bool:
    kinds = model.setting("layer_types")
    if kinds:
        return kinds[block] not in ("sliding_attention", "chunked_attention")
    if model.setting("use_sliding_window") is False or block < (model.setting("max_window_layers") or 0):
        return True
    period = model.setting("sliding_window_pattern")
    return bool(period and (block + 1) % period == 0)


def _mamba_state_bytes(model: Checkpoint) -> int:
    channels = (model.setting("mamba_expand", "expand") or 2) * (model.setting("hidden_size") or 0)
    states = model.setting("mamba_d_state", "state_size", "ssm_state_size") or 0
    return int(2 * channels * (states + (model.setting("mamba_d_conv", "conv_kernel") or 4)))
