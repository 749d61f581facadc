"""What llama.cpp will make of a model: each tensor's type, the file's size, and the types that a recipe insists on."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, some
from hyperquant.model.anatomy import Anatomy, Layer, common_name
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.selection import Selection

EMBEDDING, HEAD = "token_embd", "output"
_TOKENIZER_BYTES_PER_TOKEN = 36
_KEY = "recipe.layers"


def bits_of(tensor_type: str) -> float:
    return float(read_conf("gguf")["tensor_types"][tensor_type]["bits"])


def base_type(file_type: str) -> str:
    return str(read_conf("gguf")["types"][file_type]["base"])


def type_that_fits(tensor_type: str, columns: int) -> str:
    facts = read_conf("gguf")["tensor_types"][tensor_type]
    if columns % facts.get("block", 1) == 0:
        return tensor_type
    fallback = facts.get("fallback", "F16")
    return fallback if fallback == "refused" else type_that_fits(fallback, columns)


@dataclass(frozen=True)
class GgufLayout:
    source: Checkpoint
    anatomy: Anatomy
    selection: Selection
    file_type: str

    @cached_property
    def wishes(self) -> dict[Layer, str]:
        """The types that the recipe sets itself. What it excludes keeps the source's."""
        kept = {layer: self.source.dtype for layer in self.selection.excluded if layer.role not in ("router", "other")}
        schemes = self.selection.schemes
        named = {x: base_type(name) for x, name in schemes.items() if name != self.file_type or x.role == "head"}
        if self.selection.keeps_embedding:
            kept[self._embedding] = self.source.dtype
        return named | kept

    @cached_property
    def overrides(self) -> dict[str, str]:
        """The same, by the tensors' names in GGUF and as they will be stored."""
        return {
            name: type_that_fits(wish, x.columns) for x, wish in self.wishes.items() for name in self._tensor_names(x)
        }

    @cached_property
    def types(self) -> dict[Layer, str]:
        layers = [layer for layer in self.anatomy.layers if layer.role in ("dense", "expert", "head")]
        layers += [self._embedding] * (self._embedding not in layers and not self.source.is_tied)
        return {x: type_that_fits(self.wishes.get(x) or self._usual_type(x), x.columns) for x in layers}

    @property
    def bytes(self) -> int:
        bits = sum(x.rows * x.columns * bits_of(kind.replace("refused", "F16")) for x, kind in self.types.items())
        # Norms, routers and the like are kept in FP32.
        others = {name for names in self.anatomy.blocks for name in names} - {layer.tensor for layer in self.types}
        bits += 32 * sum(self.source.tensors[name].elements for name in others)
        return int(bits / 8) + _TOKENIZER_BYTES_PER_TOKEN * int(self.source.setting("vocab_size") or 0)

    @property
    def needs_importance(self) -> bool:
        names = {self.file_type, *self.selection.schemes.values()}
        return not all(read_conf("gguf")["types"][name].get("plain") for name in names)

    def problems(self) -> Iterator[Problem]:
        if misfits := [layer.name for layer, kind in self.types.items() if kind == "refused"]:
            message = f"{self.file_type}'s blocks do not divide the rows of {some(misfits, 1)}."
            yield Problem("recipe.scheme", message, "Choose another type.")
        if self.wishes and bits_of(base_type(self.file_type)) >= 16:
            message = f"llama.cpp gives every layer of a file in {self.file_type} that type."
            yield Problem(_KEY, message, "Remove layers and exclude_layers, or choose Q8_0.")
        if unknown := [layer.name for layer in self.wishes if not self._tensor_names(layer)]:
            message = f"It is not known which GGUF tensor holds {some(unknown, 1)}."
            yield Problem(_KEY, message, "Leave it out of layers and exclude_layers.")
        sharing = defaultdict(set)
        for layer in self.types:
            for name in self._tensor_names(layer):
                sharing[name].add(self.wishes.get(layer))
        if mixed := [name for name, wishes in sharing.items() if len(wishes) > 1]:
            message = f"GGUF keeps a block's experts in one tensor, which has one type: {some(mixed, 1)}."
            yield Problem(_KEY, message, "Give them all one type, or exclude them all.")

    def warnings(self) -> Iterator[str]:
        if wider := [x for x, wish in self.wishes.items() if self.types.get(x, wish) != wish]:
            wish, given = self.wishes[wider[0]], self.types[wider[0]]
            yield f"{wish}'s blocks do not divide the rows of {some((x.name for x in wider), 1)}, which get {given}."

    @cached_property
    def _embedding(self) -> Layer:
        name = str(self.anatomy.embedding)
        if self.anatomy.head and (self.anatomy.head_is_embedding or self.source.is_tied):
            return self.anatomy.head
        rows, columns = self.source.tensors[name].shape
        return Layer(name.removesuffix(".weight"), name, rows, columns, "other")

    def _tensor_names(self, layer: Layer) -> list[str]:
        if layer.block is None:
            return [f"{EMBEDDING if layer == self._embedding else HEAD}.weight"]
        suffix = "_exps" * (layer.role == "expert")
        return [f"blk.{layer.block}.{name}{suffix}.weight" for name in _module(layer).get("tensors", ())]

    def _usual_type(self, layer: Layer) -> str:
        mix = read_conf("gguf")["types"][self.file_type]
        if bits_of(mix["base"]) >= 16:
            return str(mix["base"])
        block, blocks = layer.block or 0, len(self.anatomy.blocks)
        at_an_edge = block < blocks // 8 or block >= 7 * blocks // 8
        heads, kv_heads = (self.source.setting(f"num_{kind}_heads") or 1 for kind in ("attention", "key_value"))
        has_eight_experts = self.source.setting("num_local_experts", "num_experts") == 8
        applies = {
            "every": True,
            "first": block < blocks // 8,
            "edges": at_an_edge,
            "outer": at_an_edge or (block - blocks // 8) % 3 == 2,
            "grouped": heads // kv_heads >= 4,
            "eight_experts": has_eight_experts,
        }
        types: dict[str | None, str] = {"head": "Q6_K"}
        for key in filter(applies.get, applies):
            types |= mix.get(key, {})
        if has_eight_experts:
            narrowest = mix["base"].startswith(("IQ1", "IQ2"))
            types |= {"k": "Q4_K", "v": "Q4_K", "output": "Q5_K"} if narrowest else {"k": "Q8_0", "v": "Q8_0"}
        if layer.role == "head":
            return "Q8_0" if type_that_fits(mix["base"], layer.columns) != mix["base"] else types["head"]
        if layer.role == "expert" and "experts" in types:
            return types["experts"]
        return types.get("embedding" if layer.block is None else _module(layer).get("kind"), str(mix["base"]))


def _module(layer: Layer) -> dict[str, Any]:
    path = re.sub(r"^.*?\.\d+\.|experts\.\d+\.", "", common_name(layer.name))
    return dict(read_conf("gguf")["modules"].get(path, {}))
