"""Finds a model's blocks and linear layers from the names and shapes of its tensors."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hyperquant.model.checkpoint import FLOATS, Checkpoint

Role = Literal["dense", "expert", "router", "head", "other"]

_BLOCK = re.compile(r"((?:.*?\.)?(?:layers|h|blocks))\.(\d+)\.")
_EMBEDDING = re.compile(r"(^|\.)(\w*embed(?!_out)\w*|wte|wpe)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)$")
_ROUTER = re.compile(r"\.(router(\.layer|\.proj)?|gate|shared_expert_gate)$")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)$")
_FUSED_EXPERTS = re.compile(
    r"(?P<moe>.*)\.((?P<gate_up>input_linear\.weight|experts\.gate_up_proj)|output_linear\.weight|experts\.down_proj)$"
)
_WRITES_RESIDUAL = re.compile(r"o_proj|out_proj|down_proj|output_linear|w2|fc2|dense|dense_4h_to_h|c_proj")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass(frozen=True)
class Layer:
    """One matrix that can be quantized. Layers of the role "other" lie outside the language model."""

    name: str
    """The module's name in an export."""
    tensor: str
    """The tensor that holds its weights in the source."""
    rows: int
    columns: int
    role: Role
    block: int | None = None
    part: tuple[int, int] | None = None
    """For a tensor that holds all experts: this layer's expert and first row."""

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def in_mixer(self) -> bool:
        """Whether it is in attention or a Mamba mixer, as the families that we rotate and smooth name them."""
        return self.parent.endswith(("self_attn", "mamba"))

    @property
    def writes_residual(self) -> bool:
        """Whether it is the last layer of its attention, Mamba mixer or MLP."""
        return _WRITES_RESIDUAL.fullmatch(self.leaf) is not None

    @property
    def expert(self) -> tuple[str, int, str] | None:
        """The module of all the block's experts, this expert's number, and transformers' name for the leaf."""
        match = _EXPERT.match(self.name)
        return (match[1], int(match[2]), _PROJECTIONS.get(match[3], match[3])) if match else None


@dataclass(frozen=True)
class Anatomy:
    blocks: tuple[tuple[str, ...], ...]
    """The names of each block's tensors."""
    outside: tuple[str, ...]
    layers: tuple[Layer, ...]
    embedding: str | None
    unsplittable: tuple[str, ...]
    """Tensors of many experts in a layout that we cannot cut into layers."""

    @property
    def head(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.role == "head"), None)

    def layers_in(self, block: int | None) -> list[Layer]:
        return [layer for layer in self.layers if layer.block == block]

    @property
    def head_is_embedding(self) -> bool:
        return self.head is not None and self.head.tensor == self.embedding


def common_name(name: str) -> str:
    """One spelling for the names that checkpoints, transformers and Quark give to the same thing."""
    name = name.replace(".block_sparse_moe.", ".mlp.").replace(".router.layer", ".router")
    return re.sub(r"(?<=\d\.)w[123]\b", lambda match: _PROJECTIONS[match[0]], name)


def as_pattern(name: str) -> str:
    """The name with a * for each number of a block or an expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def anatomy_of(checkpoint: Checkpoint) -> Anatomy:
    block_of = _block_numbers(checkpoint)
    blocks: list[list[str]] = [[] for _ in range(max(block_of.values(), default=-1) + 1)]
    layers: list[Layer] = []
    unsplittable = []
    for name, tensor in sorted(checkpoint.tensors.items()):
        block = block_of.get(name)
        if block is not None:
            blocks[block].append(name)
        if tensor.dtype not in FLOATS:
            continue
        if len(tensor.shape) == 2 and name.endswith(".weight") and not _EMBEDDING.search(name):
            module = name.removesuffix(".weight")
            layers.append(Layer(module, name, tensor.shape[0], tensor.shape[1], _role(module, block), block))
        elif len(tensor.shape) == 3 and block is not None and _is_experts(name):
            split = list(_split_experts(checkpoint, name, block))
            layers += split
            unsplittable += [] if split else [name]

    outside = tuple(sorted(checkpoint.tensors.keys() - block_of.keys()))
    embedding = _token_embedding(checkpoint, outside)
    if embedding and not any(layer.role == "head" for layer in layers):
        rows, columns = checkpoint.tensors[embedding].shape
        layers.append(Layer("lm_head", embedding, rows, columns, "head"))
    layers.sort(key=lambda layer: len(blocks) if layer.block is None else layer.block)
    return Anatomy(tuple(map(tuple, blocks)), outside, tuple(layers), embedding, tuple(unsplittable))


def _block_numbers(checkpoint: Checkpoint) -> dict[str, int]:
    """The block of each tensor in the language model's stack; a vision tower or an MTP head has none."""
    matches = {name: match for name in checkpoint.tensors if (match := _BLOCK.match(name))}
    sizes: Counter[str] = Counter()
    for name, match in matches.items():
        if not re.search(r"vis(ion|ual)|audio|mtp", match[1]):
            sizes[match[1]] += checkpoint.tensors[name].bytes
    stack = max(sizes, key=sizes.__getitem__, default=None)
    count = checkpoint.setting("num_hidden_layers", "n_layer", "num_layers") or len(matches)
    return {name: int(match[2]) for name, match in matches.items() if match[1] == stack and int(match[2]) < count}


def _token_embedding(checkpoint: Checkpoint, outside: tuple[str, ...]) -> str | None:
    tables = [name for name in outside if _EMBEDDING.search(name) and len(checkpoint.tensors[name].shape) == 2]
    # A multi-token-prediction block may hold a copy, under a longer name.
    return max(tables, key=lambda name: (checkpoint.tensors[name].shape[0], -len(name)), default=None)


def _role(module: str, block: int | None) -> Role:
    if block is None:
        return "head" if _HEAD.search(module) and "mtp" not in module else "other"
    return "expert" if _EXPERT.match(module) else "router" if _ROUTER.search(module) else "dense"


def _is_experts(name: str) -> bool:
    return ".experts." in name or _FUSED_EXPERTS.match(name) is not None


def _split_experts(checkpoint: Checkpoint, name: str, block: int) -> Iterator[Layer]:
    match = _FUSED_EXPERTS.match(name)
    if not match or _experts_are_transposed(checkpoint, match["moe"]):
        return
    experts, rows, columns = checkpoint.tensors[name].shape
    leaves = ("gate_proj", "up_proj") if match["gate_up"] else ("down_proj",)
    rows //= len(leaves)
    for expert in range(experts):
        for position, leaf in enumerate(leaves):
            module = f"{match['moe']}.experts.{expert}.{leaf}"
            yield Layer(module, name, rows, columns, "expert", block, (expert, position * rows))


def _experts_are_transposed(checkpoint: Checkpoint, moe: str) -> bool:
    gate_up, down = (checkpoint.tensors.get(f"{moe}.experts.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    if down is None:
        return False
    return gate_up is None or gate_up.shape[1:] != (2 * down.shape[2], down.shape[1])
