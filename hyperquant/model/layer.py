"""A linear layer and what it does. Code outside this package asks a layer for these facts, and never reads its name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Role = Literal["attention", "mixer", "mlp", "experts", "shared_experts", "router", "head", "mtp", "other"]
"""The part of the model that a layer is in. A mixer is Mamba or linear attention.

"mtp" is the draft head for multi-token prediction, and "other" is, say, a vision tower.
"""

Projection = Literal[
    "q", "k", "v", "qkv", "q_a", "q_b", "kv_a", "kv_b", "index_q", "index_k", "input", "z", "b", "a",
    "output", "gate", "up", "gate_up", "down", "router", "shared_router", "other",
]  # fmt: skip
"""What a layer computes within its part. The four with _a and _b are those of latent attention.

index_q and index_k give the queries and keys with which sparse attention picks what to attend to.
z, b and a are the gates of linear attention, where they are layers of their own.
"""

Feed = Literal["last_rows", "last_rows_of_each_head", "middle_rows", "squared_rows"]
"""Which of a layer's rows the next layer reads, and how. conf/families/llama.yaml explains each."""

MIXER_ROLES = ("attention", "mixer")


@dataclass(frozen=True)
class LayerFunction:
    """What a layer does in its block. It is the same in every block and every expert."""

    role: Role
    projection: Projection = "other"
    norm: str | None = None
    """The name, inside the block, of the norm whose output it reads. It is known only from a family's file."""
    fed_by: Projection | None = None
    """The layer beside this one whose rows can take a factor from this one's columns."""
    fused: tuple[Projection, ...] = ()
    """The projections, this one among them, that engines run as one layer."""
    known_from: Literal["family", "usual name", "guess"] = "family"
    reads_residual: bool = True
    """Whether its norm is one of the residual stream, and not one within its part."""
    never_quantized: bool = False
    feed: Feed = "last_rows"
    """How the last layer of its part reads the layer that it is `fed_by`."""


class Expert(NamedTuple):
    """Where a layer lies among a block's experts."""

    module: str
    """The module that holds all of the block's experts."""
    number: int
    leaf: str
    """The last word of the layer's name, as transformers spells it."""


class FusedGroup(NamedTuple):
    """Layers with the same group are one layer in an engine."""

    title: str
    module: str


@dataclass(frozen=True)
class Layer:
    """One matrix that can be quantized. Two layers of a model are the same if their names are."""

    name: str
    """The module's name in an export."""
    tensor: str = field(compare=False)
    """The tensor that holds its weights in the source."""
    rows: int = field(compare=False)
    columns: int = field(compare=False)
    function: LayerFunction = field(compare=False)
    block: int | None = field(default=None, compare=False)
    expert: Expert | None = field(default=None, compare=False)
    first_row: int | None = field(default=None, compare=False)
    """If the source stacks all experts in one tensor, where this layer starts in its expert's matrix."""
    is_transposed: bool = field(default=False, compare=False)
    """Whether that tensor is [experts, in, out]."""
    stacked_bias: str | None = field(default=None, compare=False)
    """The tensor that holds all experts' biases for it, if there is one."""
    within: "tuple[Layer, int] | None" = field(default=None, compare=False)
    """For keys or values that have no layer of their own: the layer that computes them, and their first row in it."""
    copies: int = field(default=1, compare=False)
    """In a condensed plan, how many experts' layers this one stands for, itself among them."""
    first_expert: int = field(default=0, compare=False)
    """In a piece that holds only a part of a stack, the number of the expert with which that part starts."""
    in_draft: bool = field(default=False, compare=False)
    """Whether it is in the draft head, which lies outside the blocks."""

    @property
    def role(self) -> Role:
        return "mtp" if self.in_draft else self.part

    @property
    def part(self) -> Role:
        """Its role or, in the draft head, the role that it would have in one of the model's blocks."""
        return self.function.role

    @property
    def projection(self) -> Projection:
        return self.function.projection

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def weight_name(self) -> str:
        """The name of its weights in an export."""
        return f"{self.name}.weight"

    @property
    def bias_name(self) -> str:
        return f"{self.name}.bias"

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def short_name(self) -> str:
        """The last word of its name, shortened for a chart."""
        return self.leaf.removesuffix("_proj")

    @property
    def is_stacked(self) -> bool:
        """Whether the source keeps it in a tensor of all experts."""
        return self.first_row is not None

    @property
    def is_dense(self) -> bool:
        """Whether it is in a block or the draft head's, and is neither a routed expert's nor a router."""
        return self.part in ("attention", "mixer", "mlp", "shared_experts")

    @property
    def can_be_quantized(self) -> bool:
        """Whether a recipe may ask for it."""
        return self.part != "other" and not self.function.never_quantized

    @property
    def is_ordinary(self) -> bool:
        """Whether a recipe that asks for its block asks for it too, as it does not for a router."""
        return (self.is_dense or self.kind == "experts") and self.can_be_quantized

    @property
    def is_quantized_by_default(self) -> bool:
        return self.is_ordinary and not self.in_draft

    @property
    def kind(self) -> Literal["dense", "experts"]:
        """The column of an engine's support matrix that applies to it."""
        if self.part == "experts":
            return "experts"
        return "dense"

    @property
    def in_mixer(self) -> bool:
        """Whether it is in the half of a block that mixes tokens: attention or Mamba."""
        return self.role in MIXER_ROLES

    @property
    def writes_residual(self) -> bool:
        """Whether it is the last layer of its attention, mixer or MLP."""
        return self.projection in ("output", "down")

    @property
    def fused_matrix(self) -> "FusedGroup | None":
        """The group whose weights an engine stacks into one matrix with this layer's, if there is any."""
        if self.part == "experts" and not self.writes_residual:
            return FusedGroup("an expert's gate and up", self.parent)
        return self.fused_group if self.is_dense else None

    @property
    def fused_group(self) -> FusedGroup | None:
        """The group that engines run as one layer with this one, if there is any."""
        if self.part == "experts" and self.expert:
            return FusedGroup("a block's experts", self.expert.module)
        if not self.is_dense or not self.function.fused:
            return None
        *others, last = self.function.fused
        return FusedGroup(f"{', '.join(others)} and {last}", self.parent)


def experts_among(layers: Iterable[Layer]) -> int:
    """How many routed experts one block's layers make up."""
    return sum(layer.copies for layer in layers if layer.role == "experts" and layer.writes_residual)
