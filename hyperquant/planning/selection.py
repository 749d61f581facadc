"""Decides which layers get which scheme."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate

from hyperquant.config.schema import Recipe
from hyperquant.core.errors import Problem, nearest
from hyperquant.model.anatomy import Anatomy, Layer, as_pattern, common_name

# Tried in turn; the first that the model has is taken.
_KV_LAYERS = (("*k_proj", "*v_proj"), ("*qkv_proj",), ("*query_key_value",), ("*Wqkv",), ("*kv_b_proj",))
_Q_LAYERS = (("*q_proj",), ("*q_b_proj",))


@dataclass(frozen=True)
class Selection:
    schemes: dict[Layer, str]
    """The layers to quantize, in the order of their blocks."""
    kv_layers: tuple[Layer, ...]
    q_layers: tuple[Layer, ...]
    excluded: frozenset[Layer] = frozenset()
    keeps_embedding: bool = False
    """These two say what the recipe names outright, since GGUF would quantize the head and the embedding too."""


class Names:
    """Every name by which a pattern can mean a layer: its tensor's, its module's, and those of its parents."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._layers: dict[str, list[Layer]] = defaultdict(list)
        for tensor in (*anatomy.outside, *(name for block in anatomy.blocks for name in block)):
            for name in _with_parents(tensor):
                self._layers.setdefault(name, [])
        for layer in anatomy.layers:
            own = f"{layer.name}.weight"
            # A tied head has no tensor of its own: a pattern for the embedding does not mean the head.
            spellings = {own, common_name(own), layer.tensor if layer.part else own}
            for name in {parent for spelling in spellings for parent in _with_parents(spelling)}:
                self._layers[name].append(layer)

    def find(self, pattern: str) -> set[Layer] | None:
        """The layers meant, which may be none (as for a norm); None if no name matches at all."""
        if pattern in self._layers:
            return set(self._layers[pattern])
        matched = list(filter(re.compile(translate(pattern)).match, self._layers))
        return {layer for name in matched for layer in self._layers[name]} if matched else None

    def hint(self, pattern: str) -> str:
        shapes = {as_pattern(name) for name, layers in self._layers.items() if layers}
        modules = sorted(name for name in shapes if not name.endswith((".weight", "*")))
        word = pattern.strip("*.")
        by_tail = {".".join(name.split(".")[-word.count(".") - 1 :]).lower(): name for name in modules}
        close = [by_tail[tail] for tail in nearest(word, by_tail, count=3, cutoff=0)]
        return f"The nearest layers are {', '.join(close)}."


def without_idle_patterns(recipe: Recipe, names: Names) -> tuple[Recipe, list[Problem]]:
    """The recipe without the patterns that match nothing in this model, and a problem for each of them."""
    excluded = [pattern for pattern in recipe.exclude_layers if names.find(pattern) is not None]
    layers = {pattern: scheme for pattern, scheme in recipe.layers.items() if names.find(pattern)}
    idle = [("exclude_layers", pattern) for pattern in recipe.exclude_layers if pattern not in excluded]
    idle += [("layers", pattern) for pattern in recipe.layers if pattern not in layers]
    problems = [Problem(f"recipe.{key}", f"'{p}' matches no layer of the model.", names.hint(p)) for key, p in idle]
    return recipe.model_copy(update={"exclude_layers": tuple(excluded), "layers": layers}), problems


def select(recipe: Recipe, anatomy: Anatomy, names: Names) -> tuple[Selection, list[Problem]]:
    assert recipe.scheme is not None
    chosen = {layer: recipe.scheme for layer in anatomy.layers if layer.role in ("dense", "expert")}
    excluded = _matching(recipe.exclude_layers, names)
    problems = []
    for pattern, scheme in recipe.layers.items():
        meant = {layer for layer in names.find(pattern) or () if layer.role != "other"}
        ordinary = {layer for layer in meant if layer.role in ("dense", "expert")}
        # A pattern asks for the head or the routers outright only if it means nothing else.
        layers = (ordinary or meant) - excluded
        chosen |= dict.fromkeys(layers, scheme)
        if not layers:
            message = f"All that '{pattern}' matches is excluded, or lies outside the language model."
            problems.append(Problem("recipe.layers", message, "Remove it, or narrow exclude_layers."))
    schemes = {layer: chosen[layer] for layer in anatomy.layers if layer in chosen and layer not in excluded}
    if not schemes:
        problems.append(Problem("recipe.exclude_layers", "Nothing is left to quantize.", "Exclude fewer layers."))

    attention: dict[str, tuple[Layer, ...]] = {}
    for key, part, usual in (("kv_layers", "kv_cache", _KV_LAYERS), ("q_layers", "attention", _Q_LAYERS)):
        given = getattr(recipe.template, key)
        found = next(filter(None, (_matching(patterns, names) for patterns in ([given] if given else usual))), set())
        attention[key] = tuple(x for x in anatomy.layers if getattr(recipe, part) and x in found and x.role == "dense")
        if getattr(recipe, part) and not attention[key]:
            fix = f"Name them in recipe.template.{key}, or set recipe.{part}=null."
            problems.append(Problem(f"recipe.{part}", "No attention projections were found in the model.", fix))
    tables = _with_parents(str(anatomy.embedding))
    kept = any(fnmatchcase(name, pattern) for pattern in recipe.exclude_layers for name in tables)
    return Selection(schemes, attention["kv_layers"], attention["q_layers"], frozenset(excluded), kept), problems


def _matching(patterns: Iterable[str], names: Names) -> set[Layer]:
    return {layer for pattern in patterns for layer in names.find(pattern) or ()}


def _with_parents(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words) + 1)]
