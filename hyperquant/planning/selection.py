"""Decides which layers get which scheme.

Once condensed, one expert's layer stands for all that are like it, so that rules and sizes are worked out once.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hyperquant.config import catalog, recipes
from hyperquant.config.catalog import Engine, FormatEntry, LayerKind
from hyperquant.config.schema import Recipe
from hyperquant.core.errors import Problem, some
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import global_scheme, in_every_engine, unquantized_for
from hyperquant.model.layer import Layer, Projection
from hyperquant.planning.patterns import ROLE_WORDS, Names, matches_any

UNDECIDED = ""
"""The scheme of a layer for which a search has yet to choose."""

# The projections whose outputs attention reads. They are tried in turn, and the first that the model has are taken.
_PROJECTIONS: dict[str, list[tuple[Projection, ...]]] = {
    "kv_cache": [("k", "v"), ("qkv",), ("kv_b",), ("kv_a",)],
    "attention": [("q",), ("q_b",)],
}


@dataclass(frozen=True)
class Selection:
    """The layers that a recipe quantizes, and those whose outputs get a scale for attention."""

    schemes: dict[Layer, str]
    """The layers to quantize, in the order of their blocks."""
    kv_layers: tuple[Layer, ...] = ()
    q_layers: tuple[Layer, ...] = ()
    excluded: frozenset[Layer] = frozenset()
    keeps_embedding: bool = False
    """These two say what the recipe names outright, for a format that would quantize the head and the embedding."""

    kept: dict[Layer, str] = field(default_factory=dict)
    """The layers that the recipe leaves alone and that stay quantized as they were released, with their schemes."""
    unscaled_cache: tuple[Layer, ...] = ()
    """The layers whose keys and values the engine caches in FP8 with no scale from the export."""

    @cached_property
    def stored(self) -> dict[Layer, str]:
        """Every layer that the export holds quantized, with its scheme."""
        return self.schemes | self.kept

    @cached_property
    def used_schemes(self) -> set[tuple[str, LayerKind]]:
        """Each scheme, with each kind of layer that has it."""
        return {(scheme, layer.kind) for layer, scheme in self.stored.items()}

    def among(self, layers: Sequence[Layer]) -> "Selection":
        """The selection for these condensed layers alone."""
        schemes = {layer: self.schemes[layer] for layer in layers if layer in self.schemes}
        kept = {layer: self.kept[layer] for layer in layers if layer in self.kept}
        return replace(self, schemes=schemes, kept=kept, excluded=self.excluded.intersection(layers))


def without_idle_patterns(recipe: Recipe, names: Names) -> tuple[Recipe, list[tuple[str, str]]]:
    """The recipe without the patterns that match nothing in this model, and each of them after its key.

    A role that the model lacks is not listed, so that one recipe serves every family.
    """
    excluded = tuple(pattern for pattern in recipe.exclude_layers if names.find(pattern) is not None)
    layers = {pattern: scheme for pattern, scheme in recipe.layers.items() if names.find(pattern)}
    idle = [("recipe.exclude_layers", it) for it in recipe.exclude_layers if it not in excluded]
    idle += [("recipe.layers", it) for it in recipe.layers if it not in layers and it.lower() not in ROLE_WORDS]
    # These stay, since a recipe with none left would include everything.
    idle += [("recipe.include_layers", it) for it in recipe.include_layers if names.find(it) is None]
    return recipe.model_copy(update={"exclude_layers": excluded, "layers": layers}), idle


def select(recipe: Recipe, anatomy: Anatomy, names: Names) -> tuple[Selection, list[Problem]]:
    """Applies the recipe's scheme, overrides and exclusions to a model. Also returns the mistakes in them."""
    excluded = names.find_all(recipe.exclude_layers)
    schemes, problems = _schemes(recipe, anatomy, names, excluded)
    if recipe.include_layers:
        excluded.update(layer for layer in anatomy.layers if layer not in schemes)

    def attention_operands(key: str, template_key: str) -> tuple[Layer, ...]:
        if not getattr(recipe, key):
            return ()
        found = _attention_operands(anatomy, names, getattr(recipe.template, template_key), key)
        if not found:
            fix = f"Name them in recipe.template.{template_key}, or set recipe.{key}=null."
            problems.append(Problem(f"recipe.{key}", "No attention projections were found in the model.", fix))
        return found

    kv_layers = attention_operands("kv_cache", "kv_layers")
    q_layers = attention_operands("attention", "q_layers")
    keeps_embedding = bool(recipe.include_layers) or matches_any(str(anatomy.embedding), recipe.exclude_layers)
    return Selection(schemes, kv_layers, q_layers, frozenset(excluded), keeps_embedding), problems


def main_scheme(model: Checkpoint, selection: Selection, usual: str, engine: Engine) -> str:
    """The scheme of which the others are overrides in Quark's config. `usual` is the recipe's.

    It is that of the experts, where it may be: ATOM needs that, and an override takes an entry for each expert.
    """
    stored = selection.stored
    wanted = {scheme for layer, scheme in stored.items() if layer.role == "experts"}
    if selection.kv_layers:
        wanted = set() if engine.overrides_with_kv_cache else {stored[it] for it in selection.kv_layers if it in stored}
    if len(wanted) == 1:
        usual = wanted.pop()
    elif usual not in stored.values():
        usual = next(iter(stored.values()), usual)
    return global_scheme(in_every_engine(model, engine), stored, usual)


def with_one_scheme(anatomy: Anatomy, scheme: str, export_format: FormatEntry) -> Selection:
    """The selection of a recipe that says nothing but its scheme and its format."""
    unloadable = unquantized_for(anatomy, export_format.engines)
    layers = [layer for layer in anatomy.layers if layer.is_quantized_by_default and layer not in unloadable]
    return Selection(dict.fromkeys(layers, scheme))


def _schemes(
    recipe: Recipe, anatomy: Anatomy, names: Names, excluded: set[Layer]
) -> tuple[dict[Layer, str], list[Problem]]:
    assert recipe.scheme is not None
    unloadable = unquantized_for(anatomy, recipe.format.engines)
    by_default = with_one_scheme(anatomy, recipe.scheme, recipe.format).schemes
    chosen = dict(by_default)
    if recipe.include_layers:
        chosen = {}
        for pattern in recipe.include_layers:
            chosen.update(dict.fromkeys(_to_quantize(pattern, names) - unloadable, recipe.scheme))
        if not chosen:
            return by_default, [_nothing_included(recipe)]

    problems = []
    overridden = set()
    for pattern, scheme in recipe.layers.items():
        layers = _to_quantize(pattern, names) - unloadable - excluded
        chosen.update(dict.fromkeys(layers, scheme))
        overridden |= layers
        # One recipe serves every family, in some of which a role has nothing to quantize.
        if not layers and pattern.lower() not in ROLE_WORDS:
            why = "is excluded, is never quantized, or lies outside the language model"
            fix = "Remove it, or narrow exclude_layers."
            problems.append(Problem("recipe.layers", f"All that '{pattern}' matches {why}.", fix))

    in_order = {layer: chosen[layer] for layer in anatomy.layers if layer in chosen and layer not in excluded}
    included = set(map(str.lower, recipe.include_layers))
    if included > {"mtp"} and any(layer.in_draft for layer in in_order):
        in_order = _with_draft_like_blocks(in_order, overridden)
        if not any(layer.in_draft for layer in in_order):
            message = "The draft head has none of the kinds of layer that are quantized in the model's blocks."
            problems.append(Problem("recipe.include_layers", message, "Leave mtp out, or name it in recipe.layers."))
    in_draft = [name for layer, name in in_order.items() if layer.in_draft and name in catalog.schemes()]
    static = [name for name in in_draft if catalog.schemes()[name].static]
    if static:
        message = f"{static[0]} needs calibration, and no text is run through the draft head."
        fix = "Give it a scheme that needs none: 'recipe.layers={mtp: ptpc_fp8}'."
        problems.append(Problem("recipe.layers", message, fix))
    if not in_order:
        problems.append(Problem("recipe.exclude_layers", "Nothing is left to quantize.", "Exclude fewer layers."))
    return in_order, problems


def _with_draft_like_blocks(schemes: dict[Layer, str], overridden: set[Layer]) -> dict[Layer, str]:
    """Where a recipe includes the draft head beside other layers, the head is quantized as the last block is."""
    in_blocks = {(layer.part, layer.leaf): scheme for layer, scheme in schemes.items() if layer.block is not None}
    alike = {}
    for layer, scheme in schemes.items():
        if not layer.in_draft or layer in overridden or not in_blocks:
            alike[layer] = scheme
        elif (layer.part, layer.leaf) in in_blocks:
            alike[layer] = in_blocks[layer.part, layer.leaf]
    return alike


def _to_quantize(pattern: str, names: Names) -> set[Layer]:
    """A pattern asks for the draft head, and after it for the head or the routers, only if it means nothing else."""
    meant = {layer for layer in names.find_all([pattern]) if layer.can_be_quantized}
    ordinary = {layer for layer in meant if layer.is_ordinary}
    return {layer for layer in ordinary if not layer.in_draft} or ordinary or {it for it in meant if not it.in_draft}


def _nothing_included(recipe: Recipe) -> Problem:
    fix = "To quantize all of its layers, set 'recipe.include_layers=[]'."
    if recipe.scheme in recipes.available():
        fix = f"To quantize all of its layers, use recipe={recipe.scheme}."
    message = f"This model has no {' and no '.join(recipe.include_layers)} to quantize."
    return Problem("recipe.include_layers", message, fix)


def _attention_operands(anatomy: Anatomy, names: Names, patterns: tuple[str, ...], key: str) -> tuple[Layer, ...]:
    """The layers that the recipe's template names or, if it names none, those with the usual projections."""
    dense = [layer for layer in anatomy.layers if layer.is_dense and not layer.in_draft]
    if patterns:
        named = names.find_all(patterns)
        return tuple(layer for layer in dense if layer in named)
    for projections in _PROJECTIONS[key]:
        found = tuple(layer for layer in dense if layer.projection in projections)
        if found:
            return found
    return ()


def condensed_layers(layers: Iterable[Layer], selection: Selection | None = None) -> tuple[Layer, ...]:
    """The layers in their order, with only the first of a block's alike experts. Its `copies` counts them all.

    Experts' layers are alike if they differ only in their number, and the selection treats them the same.
    """
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.expert is None:
            groups[layer.name].append(layer)
            continue
        treatment = None
        if selection:
            treatment = selection.schemes.get(layer) or (selection.kept.get(layer), layer in selection.excluded)
        # A name's length counts towards the size of a file's header.
        kind = (layer.expert.module, layer.expert.leaf, layer.rows, layer.columns, len(layer.name))
        groups[kind, treatment].append(layer)

    return tuple(map(representative_of, groups.values()))


def representative_of(layers: Sequence[Layer]) -> Layer:
    """The first of these alike layers, with `copies` that count them all."""
    return replace(layers[0], copies=sum(layer.copies for layer in layers)) if len(layers) > 1 else layers[0]


def weights_in(layers: Iterable[Layer]) -> int:
    """The number of weights in these layers, and in all that they stand for."""
    return sum(layer.copies * layer.elements for layer in layers)


def name_one_of(layers: Iterable[Layer]) -> str:
    """For a message: the first layer's name, and how many more these layers stand for."""
    return some((layer.name for layer in layers for _ in range(layer.copies)), 1)
