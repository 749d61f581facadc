"""A model family: what its file in conf/families/ says about its blocks and about the engines that serve it."""

from functools import cache
from typing import Any, Literal

from hyperquant.config.base import Frozen
from hyperquant.config.catalog import Rule
from hyperquant.core.conf import names_in, read_conf
from hyperquant.model.layer import MIXER_ROLES, Feed, LayerFunction, Projection, Role

_NOT_INHERITED = ("title", "model_types", "checked_on", "checked_in_vllm", "engines")

SharedExperts = Literal["excluded", "partly excluded", "quantized alone", "in another scheme"]
"""How a block's shared experts can differ from its routed ones."""


class Part(Frozen):
    """One part of a block, such as its attention. conf/families/llama.yaml explains each key."""

    module: str
    norm: str | None = None
    layers: dict[str, Projection]
    reads: dict[str, str | None] = {}
    never_quantized: tuple[str, ...] = ()
    fed_by: dict[Projection, Projection] = {}
    feed: Feed = "last_rows"
    fused: tuple[tuple[Projection, ...], ...] = ()

    def function_of(self, role: Role, layer: str) -> LayerFunction:
        """What the layer of this name, which the part lists, does."""
        projection = self.layers[layer]
        reads_residual = layer not in self.reads and projection not in ("output", "down")
        return LayerFunction(
            role,
            projection,
            self.norm if reads_residual else self.reads.get(layer),
            self.fed_by.get(projection),
            fused_with(projection, self.fused),
            reads_residual=reads_residual,
            never_quantized=layer in self.never_quantized,
            feed=self.feed,
        )


class InEngine(Frozen):
    """How one engine's code for a family differs from its code for others."""

    rules: tuple[Rule, ...] = ()
    """These come before the engine's own, where its kernels treat this family's activation otherwise."""
    reads_kv_scales: bool = True
    quantized_routers: bool = False
    rejected_tensors: tuple[str, ...] = ()
    """Patterns of names that other tools write and that the loader dies on."""
    rejected_expert_schemes: tuple[str, ...] = ()
    """Patterns of the schemes in which it loads other families' experts, but not this one's."""
    rejected_schemes: dict[str, tuple[str, ...]] = {}
    """Patterns of dense layers, each with patterns of the schemes in which it loads them wrongly or not at all."""
    rejected_shared_experts: tuple[SharedExperts, ...] = ()
    """The ways in which a block's shared experts may not differ from its routed ones, with which it fuses them."""
    builds_unread_kv: bool = False
    """Whether it builds k and v in a block that uses an earlier one's, fused with q and with scales of their own."""
    renamed: dict[str, str] = {}
    """Regular expressions and their replacements, which turn a layer's name into the one that the engine looks up.

    Only what the loader does not translate is listed. {second_number} is the block's, counted on from the last block.
    """
    names_mislead: bool = False
    """Whether another engine would take its names for other layers', so that only an export for it has them."""
    draft_module: str | None = None
    """The name under which it builds the draft head's block, where the checkpoint stores that as one block more."""
    also_named: dict[str, str] = {}
    """The same, for a second name that the engine looks up beside the first."""
    also_excluded: dict[str, str] = {}
    """A regular expression for unquantized layers, and one more entry that `exclude` needs where it finds one."""
    splits_qkv: bool = False
    """Whether it looks up q, k and v one by one, though for other families it does not."""
    splits_gate_up: bool = False
    """Whether it looks for overrides on gate and on up, though the checkpoint holds them as one layer."""
    no_overrides: tuple[str, ...] = ()
    """Patterns of the layers that always get the global scheme, unless they are excluded."""
    no_input_rotation: tuple[str, ...] = ()
    """Patterns of the layers whose online rotation it would not find."""
    no_exclusions: tuple[str, ...] = ()
    """Patterns of the layers that it loads only quantized."""
    only_unquantized: tuple[str, ...] = ()
    """Patterns of the layers that it never loads quantized. They stay as they are in each format that it reads."""
    also_as_released: tuple[str, ...] = ()
    """Patterns of layers that no recipe quantizes, but that it loads in the scheme of the family's own releases."""
    in_format: dict[str, "InEngine"] = {}
    """What holds beside all this in a format that has rules of its own, by that format's name."""

    def together_with(self, other: "InEngine") -> "InEngine":
        """These facts and the other's. Lists and mappings are joined, and a switch that the other sets is its own."""
        joined = {}
        for key in other.model_fields_set:
            value = getattr(other, key)
            if isinstance(value, dict):
                value = getattr(self, key) | value
            elif isinstance(value, tuple):
                value = getattr(self, key) + value
            joined[key] = value
        return self.model_copy(update=joined)


class EngineCheck(Frozen):
    """How far the engine tests take a family's tiny model in vLLM. They read this, and so does the manual."""

    depth: Literal["log-probabilities", "matching", "none"] = "log-probabilities"
    why: str | None = None
    """Why they go no further, where they stop short of the log-probabilities."""


class Family(Frozen):
    """Models whose blocks are built alike. conf/families/llama.yaml explains each key."""

    title: str
    model_types: tuple[str, ...]
    final_norm: str
    parts: dict[Role, Part]
    norm_offset: float = 0
    projectors: tuple[str, ...] = ()
    any_language_model: bool = False
    blocks_sharing_kv: str | None = None
    cached_norms: tuple[str, ...] = ()
    qkv_in_order: bool = False
    checked_on: tuple[str, ...] = ()
    checked_in_vllm: EngineCheck = EngineCheck()
    built_as: dict[str, str] = {}
    not_smoothed: str | None = None
    no_rotation_with: dict[str, str] = {}
    no_rotation: str | None = None
    """Why the residual stream cannot be rotated, if it cannot."""
    defaults: dict[str, Any] = {}
    """What published configs leave to transformers' code, which the plan cannot import."""
    engines: dict[str, InEngine] = {}

    @property
    def keeps_gate_up_whole(self) -> bool:
        """Whether an expert's gate and up are one layer."""
        return "experts" in self.parts and "gate_up" in self.parts["experts"].layers.values()

    def norm_before(self, role: Role) -> str | None:
        """The norm that opens the half of a block in which a layer of this role lies."""
        is_mixer = role in MIXER_ROLES
        return next((part.norm for other, part in self.parts.items() if (other in MIXER_ROLES) == is_mixer), None)


def function_in(parts: dict[Role, Part], path: str) -> LayerFunction | None:
    """What the layer at this path inside a block does, or None if no part lists it."""
    for role, part in parts.items():
        for layer in part.layers:
            if path == f"{part.module}.{layer}".removeprefix("."):
                return part.function_of(role, layer)
    return None


def fused_with(projection: Projection, groups: tuple[tuple[Projection, ...], ...]) -> tuple[Projection, ...]:
    """The group that holds this projection, or an empty one."""
    return next((tuple(group) for group in groups if projection in group), ())


@cache
def families() -> dict[str, Family]:
    """Every family, by the name of its file."""
    return {name: Family(**_with_inherited_keys(name)) for name in names_in("families") if not name.startswith("_")}


def family_of(model_type: object) -> Family | None:
    """The family that lists this `model_type` of config.json, or None if no file does."""
    return next((family for family in families().values() if model_type in family.model_types), None)


def family_of_model(model_type: object, text_model_type: object) -> Family | None:
    """The family of a model whose language model may have a type of its own, as it does beside a vision tower."""
    whole = family_of(model_type)
    if not text_model_type:
        return whole
    language = family_of(text_model_type)
    if language is None or whole is language:
        return language
    # What feeds the language model is unknown, unless the whole's file says so.
    own: dict[str, Any] = {"projectors": ()}
    if whole:
        # An engine builds the language model with that family's code, inside its code for the whole.
        own["engines"] = engines = dict(language.engines)
        for name, facts in whole.engines.items():
            engines[name] = engines.get(name, InEngine()).together_with(facts)
    if whole and whole.any_language_model:
        own |= {"title": whole.title, "model_types": whole.model_types, "projectors": whole.projectors}
    return language.model_copy(update=own)


def _with_inherited_keys(name: str) -> dict[str, Any]:
    """A part replaces the part of the same role. An engine has other code for each family, so its facts stay behind."""
    own = dict(read_conf(f"families/{name}"))
    if "extends" not in own:
        return own
    parent = _with_inherited_keys(own.pop("extends"))
    inherited = {key: value for key, value in parent.items() if key not in _NOT_INHERITED}
    own["parts"] = inherited["parts"] | own.get("parts", {})
    return inherited | own
