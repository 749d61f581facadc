"""Finds a model's blocks and linear layers, from its family and from the names and shapes of its tensors."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from hyperquant.model import names
from hyperquant.model.checkpoint import FLOATS, Checkpoint
from hyperquant.model.family import Family, function_in
from hyperquant.model.guess import guess_function, guess_projection
from hyperquant.model.layer import Function, Layer


@dataclass(frozen=True)
class Anatomy:
    """How a checkpoint's tensors make up a language model."""

    family: Family | None
    blocks: tuple[tuple[str, ...], ...]
    """The names of each block's tensors."""
    outside: tuple[str, ...]
    """The names of all other tensors: the embedding, the final norm, the head, a vision tower."""
    layers: tuple[Layer, ...]
    """In the order of their blocks, and then those outside."""
    embedding: str | None
    unsplittable: tuple[str, ...]
    """Tensors of many experts in a layout that we cannot cut into layers."""
    stored_blocks: int
    """How many blocks the tensors' names count, without a prediction head. Those beyond the config's lie `outside`."""

    @cached_property
    def head(self) -> Layer | None:
        for layer in self.layers:
            if layer.role == "head":
                return layer
        return None

    @property
    def head_is_embedding(self) -> bool:
        return self.head is not None and self.head.tensor == self.embedding

    def layers_in(self, block: int | None) -> list[Layer]:
        """The layers of a block or, for None, those outside the blocks."""
        return list(self._layers_by_block.get(block, ()))

    @property
    def guessed_layers(self) -> list[Layer]:
        """The layers of the blocks that no family's file lists."""
        return [layer for layer in self.layers if layer.block is not None and layer.function.known_from != "family"]

    @property
    def blocks_with_state(self) -> int:
        """How many blocks keep a state of fixed size, as Mamba does."""
        return sum(_has_tensor(block, "state") for block in self.blocks)

    @property
    def has_tower(self) -> bool:
        """Whether it also reads images or sound."""
        return _has_tensor(self.outside, "tower")

    @property
    def has_conv1d(self) -> bool:
        """Whether its matrices are stored transposed, as in GPT-2."""
        return bool(self.blocks) and _has_tensor(self.blocks[0], "conv1d")

    @cached_property
    def _layers_by_block(self) -> dict[int | None, list[Layer]]:
        by_block = defaultdict(list)
        for layer in self.layers:
            by_block[layer.block].append(layer)
        return by_block


def anatomy_of(checkpoint: Checkpoint) -> Anatomy:
    """Sorts a checkpoint's tensors into blocks, and says what each of its matrices does."""
    numbers = _block_numbers(checkpoint)
    # A multi-token-prediction head may be stored as one block more than the config counts.
    count = checkpoint.block_count or len(checkpoint.tensors)
    block_of = {name: number for name, number in numbers.items() if number < count}
    blocks: list[list[str]] = [[] for _ in range(max(block_of.values(), default=-1) + 1)]
    finder = _LayerFinder(checkpoint)
    layers: list[Layer] = []
    unsplittable = []
    for name, tensor in sorted(checkpoint.tensors.items()):
        block = block_of.get(name)
        if block is not None:
            blocks[block].append(name)
        if tensor.dtype not in FLOATS:
            continue
        if len(tensor.shape) == 2 and name.endswith(".weight") and not names.pattern("embedding").search(name):
            layers.append(finder.plain_layer(name, block))
        elif len(tensor.shape) == 3 and block is not None and (".experts." in name or _stacked_ending(name)):
            experts = finder.stacked_layers(name, block)
            layers += experts
            if not experts:
                unsplittable.append(name)

    outside = tuple(sorted(checkpoint.tensors.keys() - block_of.keys()))
    embedding = _token_embedding(checkpoint, outside)
    if embedding and not any(layer.role == "head" for layer in layers):
        rows, columns = checkpoint.tensors[embedding].shape
        layers.append(Layer(names.usual_end("head"), embedding, rows, columns, Function("head")))

    def position(layer: Layer) -> int:
        if layer.block is None:
            return len(blocks)
        return layer.block

    return Anatomy(
        family=checkpoint.family,
        blocks=tuple(tuple(block) for block in blocks),
        outside=outside,
        layers=tuple(sorted(layers, key=position)),
        embedding=embedding,
        unsplittable=tuple(unsplittable),
        stored_blocks=_count_blocks(numbers),
    )


class _LayerFinder:
    """Makes the layers that a checkpoint's tensors hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._family = checkpoint.family
        self._functions: dict[str, Function] = {}

    def plain_layer(self, tensor: str, block: int | None) -> Layer:
        module = tensor.removesuffix(".weight")
        rows, columns = self._tensors[tensor].shape
        if block is not None:
            function = self._function_in_block(module)
        elif names.pattern("head").search(module):
            function = Function("head")
        else:
            function = Function("other", guess_projection(module))
        return Layer(module, tensor, rows, columns, function, block, names.expert_in(module))

    def stacked_layers(self, tensor: str, block: int) -> list[Layer]:
        """A layer for each expert's matrix in a tensor of all experts, or none if its layout is unknown."""
        ending = _stacked_ending(tensor)
        if ending is None:
            return []
        parent = tensor.removesuffix(f".{ending}")
        if self._stacks_are_transposed(parent):
            return []
        leaves = names.of_any_model("stacked_experts")[ending]
        experts, all_rows, columns = self._tensors[tensor].shape
        rows = all_rows // len(leaves)
        layers = []
        for number in range(experts):
            for position, leaf in enumerate(leaves):
                module = f"{parent}.experts.{number}.{leaf}"
                function = self._function_in_block(module)
                expert = names.expert_in(module)
                layers.append(Layer(module, tensor, rows, columns, function, block, expert, position * rows))
        return layers

    def _function_in_block(self, module: str) -> Function:
        # Blocks and experts repeat, and a large model has tens of thousands of layers.
        key = names.as_pattern(module)
        if key not in self._functions:
            path = names.as_pattern(names.pattern("block").sub("", names.common_name(module)))
            self._functions[key] = self._look_up(path)
        return self._functions[key]

    def _look_up(self, path: str) -> Function:
        if self._family is None:
            return guess_function(path)
        listed = function_in(self._family.parts, path)
        if listed:
            return listed
        guessed = guess_function(path)
        return replace(guessed, norm=self._family.norm_before(guessed.role))

    def _stacks_are_transposed(self, parent: str) -> bool:
        """The shapes must be [experts, out, in], which gate and up together show against down."""
        gate_up = self._tensors.get(f"{parent}.experts.{names.usual_leaf('experts', 'gate_up')}")
        down = self._tensors.get(f"{parent}.experts.{names.usual_leaf('experts', 'down')}")
        if down is None:
            return False
        return gate_up is None or gate_up.shape[1:] != (2 * down.shape[2], down.shape[1])


def _stacked_ending(tensor: str) -> str | None:
    for ending in names.of_any_model("stacked_experts"):
        if tensor.endswith(f".{ending}"):
            return str(ending)
    return None


def _has_tensor(tensors: tuple[str, ...], kind: str) -> bool:
    return any(names.pattern(kind).search(name) for name in tensors)


def _block_numbers(checkpoint: Checkpoint) -> dict[str, int]:
    """The block of each tensor in the language model, which is the largest stack. A vision tower's have none."""
    numbers_by_stack: dict[str, dict[str, int]] = defaultdict(dict)
    stack_bytes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        match = names.pattern("block").search(name)
        if match and not names.pattern("other_stack").search(match[1]):
            numbers_by_stack[match[1]][name] = int(match[2])
            stack_bytes[match[1]] += tensor.bytes
    if not stack_bytes:
        return {}
    return numbers_by_stack[stack_bytes.most_common(1)[0][0]]


def _count_blocks(numbers: dict[str, int]) -> int:
    blocks = set(numbers.values())
    for name, number in numbers.items():
        if names.pattern("prediction_block").search(name):
            blocks.discard(number)
    return max(blocks, default=-1) + 1


def _token_embedding(checkpoint: Checkpoint, outside: tuple[str, ...]) -> str | None:
    tables = []
    for name in outside:
        if names.pattern("embedding").search(name) and len(checkpoint.tensors[name].shape) == 2:
            tables.append(name)

    def rows_then_brevity(name: str) -> tuple[int, int]:
        # A multi-token-prediction block may hold a copy, under a longer name.
        return checkpoint.tensors[name].shape[0], -len(name)

    return max(tables, key=rows_then_brevity, default=None)
