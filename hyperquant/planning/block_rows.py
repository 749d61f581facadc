"""Where an engine cuts a layer, and where it cuts or joins the rows of one whose scales cover blocks of rows.

A layer's last block may be short. But where rows are joined to another layer's, or shared among GPUs, each piece must
hold whole blocks, since the scales are cut and joined with them.
"""

from typing import NamedTuple

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer


class Piece(NamedTuple):
    """Rows that an engine loads as one, and the number of GPUs among which it shares them."""

    title: str
    rows: int
    shards: int


def shards_of(layer: Layer, tp: int) -> tuple[int, int]:
    """Into how many pieces tensor parallelism cuts the layer's rows, and its columns."""
    # k and v are copied, not cut, when there are more GPUs than their heads.
    if layer.part == "router" or layer.projection in ("q_a", "kv_a", "k", "v"):
        return 1, 1
    if layer.writes_residual:
        return 1, tp
    return tp, 1


def pieces_of(model: Checkpoint, layer: Layer, tp: int) -> list[Piece]:
    """The pieces of the layer that must hold whole blocks, on `tp` GPUs."""
    heads = model.setting("num_attention_heads") or 1
    kv_heads = model.setting("num_key_value_heads") or heads
    # With more GPUs than KV heads, the heads are copied.
    kv_shards = min(tp, kv_heads)

    if layer.part == "attention" and layer.projection in ("k", "v"):
        return [Piece("output", layer.rows, kv_shards)]
    if layer.projection == "qkv" and layer.function.feed == "last_rows_of_each_head":
        # The rows of q, k and v alternate head by head, and an engine sorts them as it loads them.
        return [Piece("head", layer.rows // (3 * heads), 1)]
    if layer.part == "attention" and layer.projection == "qkv":
        head_size = layer.rows // (heads + 2 * kv_heads)
        return [Piece("q", heads * head_size, tp), Piece("k", kv_heads * head_size, kv_shards)]
    if layer.projection == "gate_up":
        return [Piece("gate", layer.rows // 2, tp)]
    if layer.part == "mixer" and layer.projection == "input" and (mamba := _mamba_pieces(model, layer, tp)):
        return mamba

    # Latent attention's kv_a comes last in its fused layer.
    is_joined = layer.fused_group is not None and layer.projection not in ("kv_a", "down")
    shards, _ = shards_of(layer, tp)
    return [Piece("output", layer.rows, shards)] if is_joined or shards > 1 else []


def _mamba_pieces(model: Checkpoint, layer: Layer, tp: int) -> list[Piece]:
    """Mamba 2 projects to its gate and x, which have one width, to B and C, which have another, and to dt."""
    heads = model.setting("mamba_n_heads", "mamba_num_heads")
    groups = model.setting("mamba_n_groups", "n_groups")
    state_size = model.setting("mamba_d_state", "ssm_state_size")
    if not (heads and groups and state_size):
        return []
    states = groups * state_size
    inner = (layer.rows - 2 * states - heads) // 2
    return [Piece("Mamba x", inner, tp), Piece("Mamba B", states, tp), Piece("Mamba dt", heads, tp)]
