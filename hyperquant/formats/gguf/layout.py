"""What llama.cpp will make of a model: each tensor's type, the file's size, and what a recipe or search may choose."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, some
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer, LayerFunction
from hyperquant.planning.choices import Choices, Decision, Option
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import UNDECIDED, Selection, name_one_of, weights_in

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
_REFUSED = "refused"
_TOKENIZER_BYTES_PER_TOKEN = 36
_KEY = "recipe.layers"


def bits_of(tensor_type: str) -> float:
    """The bits that a weight takes in this type, with its share of the scales."""
    return float(read_conf("gguf")["tensor_types"][tensor_type]["bits"])


def base_type(file_type: str) -> str:
    """The type that most tensors get in this mixture."""
    return str(_mixture(file_type)["base"])


def type_that_fits(tensor_type: str, columns: int) -> str:
    """The type itself or, if its blocks do not divide the rows, the one that llama.cpp falls back on."""
    facts = read_conf("gguf")["tensor_types"][tensor_type]
    if columns % facts.get("block", 1) == 0:
        return tensor_type
    fallback = facts.get("fallback", "F16")
    if fallback == _REFUSED:
        return _REFUSED
    return type_that_fits(fallback, columns)


@dataclass(frozen=True)
class GgufLayout:
    """A model in one of llama.cpp's file types."""

    source: Checkpoint
    anatomy: Anatomy
    selection: Selection
    file_type: str

    @cached_property
    def requested_types(self) -> dict[Layer, str]:
        """The types that the recipe sets itself. What it excludes keeps the source's."""
        requested = {}
        for layer, scheme in self.selection.schemes.items():
            if scheme != self.file_type or layer.role == "head":
                requested[layer] = base_type(scheme)
        for layer in self.anatomy.layers:
            if layer in self.selection.excluded and layer.role not in ("router", "mtp", "other"):
                requested[layer] = self.source.dtype
        if self.selection.keeps_embedding:
            requested[self._embedding] = self.source.dtype
        return requested

    @cached_property
    def overrides(self) -> dict[str, str]:
        """The same, by the tensors' names in GGUF and as they will be stored."""
        overrides = {}
        for layer, requested in self.requested_types.items():
            for name in self._tensor_names(layer):
                overrides[name] = type_that_fits(requested, layer.columns)
        return overrides

    @cached_property
    def types(self) -> dict[Layer, str]:
        """The type of each layer that llama.cpp quantizes, whatever other engines keep in 16 bits."""
        layers = [layer for layer in self.anatomy.layers if layer.role not in ("router", "mtp", "other")]
        if self._embedding not in layers and not self.source.is_tied:
            layers.append(self._embedding)
        types = {}
        for layer in layers:
            wanted = self.requested_types.get(layer) or self._usual_type(layer)
            types[layer] = type_that_fits(wanted, layer.columns)
        return types

    @property
    def bytes(self) -> int:
        """The predicted size of the file."""
        bits = 0.0
        for layer, kind in self.types.items():
            bits += layer.copies * layer.elements * bits_of(kind.replace(_REFUSED, "F16"))
        # Norms, routers and the like are kept in FP32.
        quantized = weights_in(layer for layer in self.types if layer.block is not None)
        bits += 32 * (self.anatomy.parameters_in_blocks - quantized)
        return int(bits / 8) + _TOKENIZER_BYTES_PER_TOKEN * int(self.source.size("vocab_size"))

    @property
    def needs_importance(self) -> bool:
        """Whether any of its types takes an importance matrix, which is measured on calibration text."""
        file_types = {self.file_type, *self.selection.schemes.values()}
        return not all(_mixture(name).get("plain") for name in file_types)

    def problems(self) -> Iterator[Problem]:
        """Yields each reason why llama.cpp cannot make this file."""
        misfits = [layer for layer, kind in self.types.items() if kind == _REFUSED]
        if misfits:
            message = f"{self.file_type}'s blocks do not divide the rows of {name_one_of(misfits)}."
            yield Problem("recipe.scheme", message, "Choose another type.")
        if self.requested_types and bits_of(base_type(self.file_type)) >= 16:
            message = f"llama.cpp gives every layer of a file in {self.file_type} that type."
            yield Problem(_KEY, message, "Remove layers and exclude_layers, or choose Q8_0.")
        unknown = [layer for layer in self.requested_types if not self._tensor_names(layer)]
        if unknown:
            message = f"It is not known which GGUF tensor holds {name_one_of(unknown)}."
            yield Problem(_KEY, message, "Leave it out of layers and exclude_layers.")

        requests_by_tensor = defaultdict(set)
        for layer in self.types:
            for name in self._tensor_names(layer):
                requests_by_tensor[name].add(self.requested_types.get(layer))
        mixed = [name for name, requests in requests_by_tensor.items() if len(requests) > 1]
        if mixed:
            message = f"GGUF keeps a block's experts in one tensor, which has one type: {some(mixed, 1)}."
            yield Problem(_KEY, message, "Give them all one type, or exclude them all.")

    def warnings(self) -> Iterator[str]:
        """Yields a warning if a layer will not get the type that the recipe sets."""
        changed = [layer for layer, kind in self.requested_types.items() if self.types.get(layer, kind) != kind]
        if changed:
            names = name_one_of(changed)
            requested = self.requested_types[changed[0]]
            yield f"{requested}'s blocks do not divide the rows of {names}, which get {self.types[changed[0]]}."

    @cached_property
    def _embedding(self) -> Layer:
        if self.anatomy.head and (self.anatomy.head_is_embedding or self.source.is_tied):
            return self.anatomy.head
        name = str(self.anatomy.embedding)
        rows, columns = self.source.tensors[name].shape
        return Layer(name.removesuffix(".weight"), name, rows, columns, LayerFunction("other"))

    def _tensor_names(self, layer: Layer) -> list[str]:
        if layer == self._embedding:
            return [EMBEDDING]
        if layer.block is None:
            return [HEAD]
        return [f"blk.{layer.block}.{name}.weight" for name in _in_gguf(layer).get("tensors", ())]

    def _usual_type(self, layer: Layer) -> str:
        base = base_type(self.file_type)
        if bits_of(base) >= 16:
            return base
        by_kind = self._types_by_block[layer.block or 0]
        if layer.role == "head":
            if type_that_fits(base, layer.columns) != base:
                return "Q8_0"
            return by_kind["head"]
        if layer.block is None:
            return by_kind.get("embedding", base)
        if layer.role == "experts" and "experts" in by_kind:
            return by_kind["experts"]
        return by_kind.get(_in_gguf(layer).get("kind", ""), base)

    @cached_property
    def _types_by_block(self) -> list[dict[str, str]]:
        return [self._types_in_block(block) for block in range(len(self.anatomy.blocks))]

    def _types_in_block(self, block: int) -> dict[str, str]:
        """The kinds of tensor that do not get the base type. conf/gguf.yaml explains the conditions."""
        blocks = len(self.anatomy.blocks)
        at_an_edge = block < blocks // 8 or block >= 7 * blocks // 8
        heads = self.source.setting("num_attention_heads") or 1
        kv_heads = self.source.setting("num_key_value_heads") or 1
        conditions = {
            "every": True,
            "first": block < blocks // 8,
            "edges": at_an_edge,
            "outer": at_an_edge or (block - blocks // 8) % 3 == 2,
            "grouped": heads // kv_heads >= 4,
            "eight_experts": self.source.setting("num_local_experts", "num_experts") == 8,
        }
        mixture = _mixture(self.file_type)
        types = {"head": "Q6_K"}
        for condition, holds in conditions.items():
            if holds:
                types.update(mixture.get(condition, {}))
        if conditions["eight_experts"]:
            if mixture["base"].startswith(("IQ1", "IQ2")):
                types.update(k="Q4_K", v="Q4_K", output="Q5_K")
            else:
                types.update(k="Q8_0", v="Q8_0")
        return types


def layout_of(plan: Plan) -> GgufLayout:
    """The layout of the plan's export."""
    return GgufLayout(plan.source, plan.anatomy, plan.selection, str(plan.recipe.scheme))


def _mixture(file_type: str) -> Any:
    return read_conf("gguf")["schemes"][file_type]


def _in_gguf(layer: Layer) -> Any:
    """The layer's entry in conf/gguf.yaml. A guess is not enough to tell llama.cpp which tensor is meant."""
    if layer.function.known_from == "guess":
        return {}
    return read_conf("gguf")["layers"].get(layer.role, {}).get(layer.projection, {})


def file_type_choices(plan: Plan, names: Names) -> Choices:
    """One decision, with an option for each file type that suits the model."""
    assert plan.recipe.goal is not None
    undecided = [layer for layer, scheme in plan.selection.schemes.items() if scheme == UNDECIDED]
    options = []
    for file_type in plan.recipe.goal.schemes or read_conf("gguf")["searched"]:
        schemes = plan.selection.schemes | dict.fromkeys(undecided, file_type)
        layout = GgufLayout(plan.source, plan.anatomy, replace(plan.selection, schemes=schemes), file_type)
        if not any(layout.problems()):
            in_blocks = [layer for layer in layout.types if layer.block is not None and layer.can_be_quantized]
            options.append(Option(file_type, layout.bytes, {layer: layout.types[layer] for layer in in_blocks}))

    layers = tuple(layer for layer in plan.selection.schemes if layer.block is not None)
    bits = {kind: bits_of(kind) for kind in read_conf("gguf")["tensor_types"]}
    return Choices(plan.request, names, (Decision(layers, tuple(options)),), other_bytes=0, bits=bits)
