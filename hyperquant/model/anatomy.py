"""Finds a model's blocks and linear layers, and what each does: from its family's file, or else from its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from hyperquant.model import names
from hyperquant.model.checkpoint import FLOATS, Checkpoint
from hyperquant.model.family import Family, families, function_in, fused_with
from hyperquant.model.layer import Layer, LayerFunction, Projection, Role


@dataclass(frozen=True)
class Anatomy:
    """How a checkpoint's tensors make up a language model."""

    family: Family | None
    blocks: tuple[tuple[str, ...], ...]
    """The names of each block's tensors."""
    outside: tuple[str, ...]
    """The names of all other tensors: the embedding, the final norm, the head, a vision tower."""
    draft: frozenset[str]
    """Those of them that make up a draft head for multi-token prediction."""
    layers: tuple[Layer, ...]
    """In the order of their blocks, and then those outside."""
    embedding: str | None
    unsplittable: tuple[str, ...]
    """Tensors of many experts in a layout that we cannot cut into layers."""
    stored_blocks: int
    """How many blocks the tensors' names count, without a prediction head. Those beyond the config's lie `outside`."""
    parameters_in_blocks: int
    blocks_with_state: int
    """How many blocks keep a state of fixed size, as Mamba does."""

    @cached_property
    def head(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.role == "head"), None)

    @property
    def head_is_embedding(self) -> bool:
        return self.head is not None and self.head.tensor == self.embedding

    def layers_in(self, block: int | None) -> list[Layer]:
        """The layers of a block or, for None, those outside the blocks."""
        return list(self._layers_by_block.get(block, ()))

    def keys_and_values_in(self, qkv: Layer) -> list[Layer]:
        """The k and the v within a layer that holds q, k and v, or none if it is not known where they lie."""
        if qkv.projection != "qkv" or qkv.in_draft or self.family is None or not self.family.qkv_in_order:
            return []
        outputs = {it.parent: it.columns for it in self.layers_in(qkv.block) if it.projection == "output"}
        query_rows = outputs.get(qkv.parent, 0)
        rows = (qkv.rows - query_rows) // 2
        first_rows: dict[Projection, int] = {"k": query_rows, "v": query_rows + rows}
        pieces = []
        for projection, first_row in first_rows.items():
            name = f"{qkv.parent}.{names.usual_leaf('attention', projection)}"
            function = LayerFunction("attention", projection)
            pieces.append(Layer(name, qkv.tensor, rows, qkv.columns, function, qkv.block, within=(qkv, first_row)))
        return pieces

    def with_keys_and_values(self, layers: Iterable[Layer]) -> list[Layer]:
        """These layers, each followed by any k and v within it."""
        return [piece for layer in layers for piece in (layer, *self.keys_and_values_in(layer))]

    @property
    def guessed_layers(self) -> list[Layer]:
        """The layers of the blocks that no family's file lists."""
        return [layer for layer in self.layers if layer.block is not None and layer.function.known_from != "family"]

    @property
    def has_tower(self) -> bool:
        """Whether it also reads images or sound."""
        return _has_tensor(self.outside, "tower")

    @property
    def projectors(self) -> list[Layer]:
        """The layers of a tower whose output enters the residual stream, as far as the family's file names them."""
        patterns = self.family.projectors if self.family else ()
        return [layer for layer in self.layers_in(None) if names.matches(layer.name, patterns)]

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
    outside = tuple(sorted(checkpoint.tensors.keys() - block_of.keys()))
    draft = frozenset(name for name in outside if name in numbers or names.pattern("draft").search(name))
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
            layers.append(finder.plain_layer(name, block, in_draft=name in draft))
        elif len(tensor.shape) == 3 and name in draft:
            layers += [replace(layer, in_draft=True) for layer in finder.stacked_layers(name, None)]
        elif len(tensor.shape) == 3 and block is not None:
            experts = finder.stacked_layers(name, block)
            layers += experts
            if not experts and (names.pattern("stack").search(name) or _stacked_ending(name)):
                unsplittable.append(name)

    embedding = _token_embedding(checkpoint, outside)
    if embedding and not any(layer.role == "head" for layer in layers):
        rows, columns = checkpoint.tensors[embedding].shape
        layers.append(Layer(names.usual_module("head"), embedding, rows, columns, LayerFunction("head")))
    layers.sort(key=lambda layer: (layer.block is None, layer.block))
    of_prediction = {number for name, number in numbers.items() if names.pattern("prediction_block").search(name)}

    return Anatomy(
        family=checkpoint.family,
        blocks=tuple(tuple(block) for block in blocks),
        outside=outside,
        draft=draft,
        layers=tuple(layers),
        embedding=embedding,
        unsplittable=tuple(unsplittable),
        stored_blocks=max(set(numbers.values()) - of_prediction, default=-1) + 1,
        parameters_in_blocks=checkpoint.parameters - sum(checkpoint.tensors[name].elements for name in outside),
        blocks_with_state=sum(_has_tensor(block, "state") for block in blocks),
    )


class _LayerFinder:
    """Makes the layers that a checkpoint's tensors hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._family = checkpoint.family
        self._is_only_planned = not checkpoint.files
        self._activation = checkpoint.setting("mlp_hidden_act", "hidden_act")
        self._functions: dict[str, LayerFunction] = {}
        self._blocks_sharing_kv = checkpoint.blocks_sharing_kv

    def plain_layer(self, tensor: str, block: int | None, in_draft: bool) -> Layer:
        module = tensor.removesuffix(".weight")
        rows, columns = self._tensors[tensor].shape
        if in_draft:
            function = self._function_in_block(module)
            # A draft head is a block, beside layers that join the model's state to the next token and that stay plain.
            if function.known_from == "guess" and function.role == "mlp" and function.projection == "other":
                function = LayerFunction("other")
        elif block is not None:
            function = self._function_in_block(module)
            # Releases hold these all the same, but nothing reads them.
            if block in self._blocks_sharing_kv and function.projection in ("k", "v"):
                function = LayerFunction("other")
        elif names.pattern("head").search(module):
            function = LayerFunction("head")
        else:
            function = LayerFunction("other", guess_projection(module))
        return Layer(module, tensor, rows, columns, function, block, names.expert_in(module), in_draft=in_draft)

    def stacked_layers(self, tensor: str, block: int | None) -> list[Layer]:
        """A layer for each expert's matrix in a tensor of all experts, or none if its layout is unknown."""
        ending = _stacked_ending(tensor)
        if ending is None:
            return []
        parent = tensor.removesuffix(f".{ending}")
        # A plain stack is [experts, out, in]. The shape of gate and up together, against that of down, shows if it is.
        gate_up = self._tensors.get(f"{parent}.experts.{names.usual_leaf('experts', 'gate_up')}")
        down = self._tensors.get(f"{parent}.experts.{names.usual_leaf('experts', 'down')}")
        gate_up_shape = gate_up.shape[1:] if gate_up else None
        if down is None or self._is_only_planned or gate_up_shape == (2 * down.shape[2], down.shape[1]):
            is_transposed = False
        # The rows of a transposed gate and up may alternate, which only a family's file can say.
        elif self._family and gate_up_shape == (down.shape[2], 2 * down.shape[1]):
            is_transposed = True
        else:
            return []

        leaves = names.of_any_model("stacked_experts")[ending]
        if self._family and self._family.keeps_gate_up_whole:
            leaves = [ending.rpartition(".")[2]]
        experts, all_rows, columns = self._tensors[tensor].shape
        if is_transposed:
            all_rows, columns = columns, all_rows
        bias = f"{tensor}_bias" if f"{tensor}_bias" in self._tensors else None

        rows = all_rows // len(leaves)
        layers = []
        # A model with no files is condensed from the start: its first expert stands for all.
        copies = experts if self._is_only_planned else 1
        for number in range(experts // copies):
            for position, leaf in enumerate(leaves):
                module = f"{parent}.experts.{number}.{leaf}"
                function = self._function_in_block(module)
                expert = names.expert_in(module)
                place = (position * rows, is_transposed, bias)
                layers.append(Layer(module, tensor, rows, columns, function, block, expert, *place, copies=copies))
        return layers

    def _function_in_block(self, module: str) -> LayerFunction:
        # Blocks and experts repeat, and a large model has tens of thousands of layers.
        key = names.as_pattern(module)
        if key not in self._functions:
            self._functions[key] = self._look_up(module)
        return self._functions[key]

    def _look_up(self, module: str) -> LayerFunction:
        path = names.as_pattern(names.pattern("before_a_part").sub("", names.common_name(module)))
        if self._family is None:
            return guess_function(path)
        function = function_in(self._family.parts, path)
        if function is None:
            function = guess_function(path)
            if function.reads_residual:
                function = replace(function, norm=self._family.norm_before(function.role))

        # Not every model of a family has the norm or the activation through which its file would move a factor.
        if function.feed == "squared_rows" and self._activation != "relu2":
            return replace(function, fed_by=None)
        norm = names.norm_tensor(module, function.norm)
        if function.norm and function.projection == "output" and norm not in self._tensors:
            return replace(function, norm=None)
        return function


def _stacked_ending(tensor: str) -> str | None:
    return next((ending for ending in names.of_any_model("stacked_experts") if tensor.endswith(f".{ending}")), None)


def _has_tensor(tensors: Iterable[str], kind: str) -> bool:
    return any(map(names.pattern(kind).search, tensors))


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


def _token_embedding(checkpoint: Checkpoint, outside: tuple[str, ...]) -> str | None:
    def likelihood(name: str) -> tuple[bool, bool, int, int]:
        rows = checkpoint.tensors[name].shape[0]
        # A multi-token-prediction block may hold a copy, under a longer name.
        return not names.pattern("positions").search(name), rows == checkpoint.setting("vocab_size"), rows, -len(name)

    matrices = [name for name in outside if len(checkpoint.tensors[name].shape) == 2]
    return max(filter(names.pattern("embedding").search, matrices), key=likelihood, default=None)


def guess_function(path: str) -> LayerFunction:
    """What the layer at this path inside a block probably does. It names no norm, since none is known."""
    if usual := function_in(names.usual_parts(), path):
        return replace(usual, known_from="usual name")
    # A new model type mostly has the layers of an older one.
    for family in families().values():
        if known := function_in(family.parts, path):
            return replace(known, norm=None, fed_by=None, known_from="usual name")

    guesses = names.of_any_model("guesses")
    roles: dict[Role, str] = guesses["roles"]
    role: Role = next((role for role, pattern in roles.items() if re.search(pattern, f".{path}")), "mlp")
    projection = guess_projection(path)
    fused = fused_with(projection, guesses["fused"])
    reads_residual = projection not in ("output", "down")
    return LayerFunction(role, projection, fused=fused, known_from="guess", reads_residual=reads_residual)


def guess_projection(name: str) -> Projection:
    """What a layer computes within its part, from the last word of its name."""
    leaf = name.rpartition(".")[2]
    leaves_of: dict[Projection, list[str]] = names.of_any_model("guesses")["projections"]
    return next((projection for projection, leaves in leaves_of.items() if leaf in leaves), "other")
