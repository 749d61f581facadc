"""`params=7b`: a Llama-shaped model of that size, for planning before a model is chosen."""

from hyperquant.model.checkpoint import Checkpoint, Tensor

_HEAD_WIDTH = 128
_KV_HEADS = 8
_VOCABULARY = 32768
_CONTEXT = 32768


def stand_in(parameters: float) -> Checkpoint:
    # Published models are about 128 times as wide as they are deep, with 12 width² weights to a block.
    width = max(1, round((parameters * 128 / 12) ** (1 / 3) / 1024)) * 1024
    ends = 2 * _VOCABULARY * width
    attention = 2 * width * (width + _KV_HEADS * _HEAD_WIDTH)
    blocks = max(1, round((parameters - ends) / (12 * width**2)))
    inner = max(1, round(((parameters - ends) / blocks - attention) / (3 * width) / 256)) * 256
    in_block = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (_KV_HEADS * _HEAD_WIDTH, width),
        "self_attn.v_proj": (_KV_HEADS * _HEAD_WIDTH, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (_VOCABULARY, width))
    shapes |= {f"model.layers.{block}.{name}": shape for block in range(blocks) for name, shape in in_block.items()}
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": _KV_HEADS,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": _CONTEXT,
    }
    tensors = {f"{name}.weight": Tensor("BF16", shape) for name, shape in shapes.items()}
    return Checkpoint(f"a Llama-shaped model of {parameters / 1e9:g}B parameters", config, tensors, ())
