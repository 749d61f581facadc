"""The tensors' headers that a config.json implies, so that a model can be planned before its weights are at hand.

Only matrices count. Norms, biases and a vision tower are left out, and the layers have their family's names.
"""

from dataclasses import replace
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.layer import Role
from hyperquant.model.names import of_any_model, usual_module

Shapes = dict[str, tuple[int, ...]]
"""The rows and columns of a part's layers, each by its own name or else by its projection."""

NEEDS_HEADERS = "Name its hub id, for which no weights are downloaded, or a folder that has its weights."
_DTYPES = {"float16": "F16", "float32": "F32"}
_HEAD_WIDTH = 128
_KV_HEADS = 8
_VOCABULARY = 32768


def stand_in(parameters: float) -> Checkpoint:
    """For `params=7b`: a Llama with about this many parameters."""
    # Published models are about 128 times as wide as they are deep, with 12 width² weights to a block.
    width = max(1, round((parameters * 128 / 12) ** (1 / 3) / 1024)) * 1024
    in_blocks = parameters - 2 * _VOCABULARY * width
    blocks = max(1, round(in_blocks / (12 * width**2)))
    in_mlp = in_blocks / blocks - 2 * width * (width + _KV_HEADS * _HEAD_WIDTH)
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": max(1, round(in_mlp / (3 * width) / 256)) * 256,
        "num_hidden_layers": blocks,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": _KV_HEADS,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": 32768,
    }
    return from_config(f"a Llama-shaped model of {parameters / 1e9:g}B parameters", config)


def from_config(name: str, config: dict[str, Any]) -> Checkpoint:
    """Returns the unquantized model that this config describes. It has no files, so it can only be planned."""
    model = Checkpoint(name, config, {}, ())
    if model.family is None or model.setting("model_type") in of_any_model("not_from_a_config"):
        message = f"The layers of a {model.model_type} cannot be told from its config."
        raise RequestError(Problem(name, message, NEEDS_HEADERS))
    try:
        shapes = _Sizes(model).of_the_model()
    except (LookupError, TypeError, ZeroDivisionError) as error:
        message = f"Its config lacks a size, or has a wrong one: {error}."
        raise RequestError(Problem(name, message, NEEDS_HEADERS)) from error
    dtype = _DTYPES.get(str(model.setting("dtype", "torch_dtype")), "BF16")
    return replace(model, tensors={tensor: Tensor(dtype, shape) for tensor, shape in shapes.items()})


class _Sizes:
    """Works out each matrix's shape from a config's sizes."""

    def __init__(self, model: Checkpoint) -> None:
        assert model.family is not None
        self._model = model
        self._parts = model.family.parts
        self._width = self.size("hidden_size")

    def size(self, *keys: str) -> int:
        """The first of these keys that is set. Raises KeyError if it is no count."""
        value = self._model.setting(*keys)
        if type(value) is not int or not 0 < value <= 10**8:
            raise KeyError(keys[0])
        return value

    def of_the_model(self) -> Shapes:
        setting, blocks = self._model.setting, usual_module("blocks")
        table = (self.size("vocab_size"), self._width)
        shapes: Shapes = {f"{usual_module('embedding')}.weight": table}
        if not self._model.is_tied:
            shapes[f"{usual_module('head')}.weight"] = table
        count = self._model.block_count or self.size("num_hidden_layers")
        for block in range(count):
            shapes |= self._of_a_block(f"{blocks}.{block}", block, self._roles_in(block))

        # A draft head is one more block with attention, and a layer that joins two states.
        in_draft: list[Role] = ["attention", *(role for role in self._roles_in(count - 1) if role != "mixer")]
        if setting("mtp_num_hidden_layers"):
            shapes |= self._of_a_block("mtp.layers.0", count - 1, in_draft)
            shapes["mtp.fc.weight"] = (self._width, 2 * self._width)
        elif setting("num_nextn_predict_layers"):
            shapes |= self._of_a_block(f"{blocks}.{count}", count - 1, in_draft)
            shapes[f"{blocks}.{count}.eh_proj.weight"] = (self._width, 2 * self._width)
        return shapes

    def _roles_in(self, block: int) -> list[Role]:
        setting = self._model.setting
        kind = self._model.block_kinds[block] if self._model.block_kinds else "attention"
        sparse: list[Role] = [role for role in ("experts", "shared_experts", "router") if role in self._parts]
        mixer: Role = "mixer" if kind in ("linear_attention", "mamba", "conv") else "attention"
        if self._parts["attention"].module == self._parts["mlp" if "mlp" in self._parts else "experts"].module:
            # Each of Nemotron-H's blocks has only one part.
            return sparse if kind == "moe" else ["mlp" if kind == "mlp" else mixer]

        listed = setting("mlp_layer_types", "moe_layer_freq")
        is_dense = (
            not setting(*of_any_model("expert_count"))
            or (isinstance(listed, list) and listed[block] in ("dense", 0))
            or block < (setting("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index") or 0)
            or block in (setting("mlp_only_layers") or ())
            or (block + 1) % (setting("decoder_sparse_step", "interleave_moe_layer_step") or 1)
        )
        return [mixer, "mlp"] if is_dense else [mixer, *sparse]

    def _of_a_block(self, prefix: str, block: int, roles: list[Role]) -> Shapes:
        shapes: Shapes = {}
        for role in roles:
            part, sizes = self._parts[role], self._of_a_part(role, block)
            module = f"{prefix}.{part.module.removesuffix('.*')}".removesuffix(".")
            if role == "experts":
                # As stacks, thousands of experts take a few headers.
                first = "gate_up" if len(part.layers) > 2 or "gate_up_proj" in part.layers else "up"
                experts = self.size(*of_any_model("expert_count"))
                for projection in (first, "down"):
                    shapes[f"{module}.{projection}_proj"] = (experts, *sizes[projection])
                continue
            layers = part.layers | {"o_proj": "output"} if "o_proj" in sizes else part.layers
            for layer, projection in layers.items():
                if shape := sizes.get(layer, sizes.get(projection)):
                    shapes[f"{module}.{layer}.weight"] = shape
        return shapes

    def _of_a_part(self, role: Role, block: int) -> Shapes:
        size, setting, width = self.size, self._model.setting, self._width
        if role == "attention":
            return self._of_attention(block) | self._of_an_indexer(block)
        if role == "mixer":
            return self._of_a_mixer()
        if role == "router":
            return {"router": (size(*of_any_model("expert_count")), width), "shared_router": (1, width)}
        if role == "mlp":
            inner = size("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
        else:
            inner = size("moe_intermediate_size", "intermediate_size")
        if role == "experts":
            width = setting("moe_latent_size", "routed_expert_hidden_size") or width
        if role == "shared_experts":
            count = setting("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
            own = setting(
                "shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"
            )
            inner = own or inner * (1 if count is None else count)
        if not inner:
            return {}
        return {"gate": (inner, width), "up": (inner, width), "gate_up": (2 * inner, width), "down": (width, inner)}

    def _of_attention(self, block: int) -> Shapes:
        size, setting, width = self.size, self._model.setting, self._width
        heads, q_rank = size("num_attention_heads"), setting("q_lora_rank")
        if setting("o_lora_rank"):
            # DeepSeek V4 has one vector for key and value, and an output in two steps.
            head, low = size("head_dim"), size("o_groups") * size("o_lora_rank")
            shapes: Shapes = {"q_a": (q_rank, width), "q_b": (heads * head, q_rank), "kv_a": (head, width)}
            return shapes | {"wo_a": (low, heads * head // size("o_groups")), "output": (width, low)}
        if rank := setting("kv_lora_rank"):
            rope, key, value = size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim")
            queries = heads * (key + rope)
            shapes = {"q_a": (q_rank, width), "q_b": (queries, q_rank)} if q_rank else {"q": (queries, width)}
            return shapes | {
                "kv_a": (rank + rope, width),
                "kv_b": (heads * (key + value), rank),
                "output": (width, heads * value),
            }

        head = setting("head_dim") or width // heads
        value = setting("v_head_dim") or head
        kv_heads = self._model.kv_heads_in(block)
        # Beside linear attention, Qwen's q also computes a gate for each head.
        queries = heads * head * (2 if setting("linear_key_head_dim") else 1)
        return {
            "q": (queries, width),
            "k": (kv_heads * head, width),
            "v": (kv_heads * value, width),
            "qkv": (queries + 2 * kv_heads * head, width),
            "output": (width, heads * value),
        }

    def _of_an_indexer(self, block: int) -> Shapes:
        size, setting, width = self.size, self._model.setting, self._width
        if sparse := setting("sparse_attention_config"):
            heads, head = sparse["sparse_num_index_heads"], sparse["sparse_index_dim"]
            shapes: Shapes = {"index_q": (heads * head, width), "index_k": (head, width)}
            return shapes if sparse["sparse_attention_freq"][block] else {}
        kinds, ratios = setting("indexer_types"), self._model.compression_ratios
        if not setting("index_n_heads") or (kinds and kinds[block] == "shared") or (ratios and ratios[block] != 4):
            return {}
        heads, head = size("index_n_heads"), size("index_head_dim")
        return {
            "index_q": (heads * head, size("q_lora_rank")),
            "indexer.wk": (head, width),
            "indexer.weights_proj": (heads, width),
        }

    def _of_a_mixer(self) -> Shapes:
        size, setting, width = self.size, self._model.setting, self._width
        if setting("linear_key_head_dim"):
            keys, heads = size("linear_num_key_heads") * size("linear_key_head_dim"), size("linear_num_value_heads")
            values = heads * size("linear_value_head_dim")
            shapes: Shapes = {"in_proj_qkvz": (2 * (keys + values), width), "in_proj_ba": (2 * heads, width)}
            gates = {"z": (values, width), "b": (heads, width), "a": (heads, width)}
            return shapes | gates | {"input": (2 * keys + values, width), "output": (width, values)}
        if linear := setting("linear_attn_config"):
            inner = linear["num_heads"] * linear["head_dim"]
            gate: Shapes = {"z": (inner, width)} if linear.get("use_full_rank_gate") else {}
            # The family lists its output layer with attention's, whose name it shares.
            return gate | {"input": (inner, width), "b": (linear["num_heads"], width), "o_proj": (width, inner)}
        heads = size("mamba_num_heads", "mamba_n_heads")
        inner = heads * size("mamba_head_dim", "mamba_d_head")
        states = size("n_groups", "mamba_n_groups") * size("ssm_state_size", "mamba_d_state")
        return {"input": (2 * (inner + states) + heads, width), "output": (width, inner)}
