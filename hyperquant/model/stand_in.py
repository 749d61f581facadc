"""`params=7b`: a Llama-shaped model of that size, for planning before a model is chosen."""

from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.layer import Projection, Role
from hyperquant.model.names import usual_module, usual_name

_HEAD_WIDTH = 128
_KV_HEADS = 8
_VOCABULARY = 32768
_CONTEXT = 32768


def stand_in(parameters: float) -> Checkpoint:
    """The config and tensor headers of a Llama with about this many parameters. It has no files."""
    # Published models are about 128 times as wide as they are deep, with 12 width² weights to a block.
    width = max(1, round((parameters * 128 / 12) ** (1 / 3) / 1024)) * 1024
    kv_width = _KV_HEADS * _HEAD_WIDTH
    in_ends = 2 * _VOCABULARY * width
    in_attention = 2 * width * (width + kv_width)
    blocks = max(1, round((parameters - in_ends) / (12 * width**2)))
    in_mlp = (parameters - in_ends) / blocks - in_attention
    inner = max(1, round(in_mlp / (3 * width) / 256)) * 256

    shapes: dict[tuple[Role, Projection], tuple[int, int]] = {
        ("attention", "q"): (width, width),
        ("attention", "k"): (kv_width, width),
        ("attention", "v"): (kv_width, width),
        ("attention", "output"): (width, width),
        ("mlp", "gate"): (inner, width),
        ("mlp", "up"): (inner, width),
        ("mlp", "down"): (width, inner),
    }
    tensors = {}
    for end in ("embedding", "head"):
        tensors[f"{usual_module(end)}.weight"] = Tensor("BF16", (_VOCABULARY, width))
    for block in range(blocks):
        for (role, projection), shape in shapes.items():
            tensors[f"{usual_name(block, role, projection)}.weight"] = Tensor("BF16", shape)

    config = {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": _KV_HEADS,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": _CONTEXT,
    }
    return Checkpoint(f"a Llama-shaped model of {parameters / 1e9:g}B parameters", config, tensors, ())
