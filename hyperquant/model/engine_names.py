"""The names under which engines look a checkpoint's layers up in its `quantization_config`.

An engine matches the config's exclusions and overrides against its own modules. Its loader translates most of the
checkpoint's names. The `engines:` section of a family's file lists those that it does not.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine
from hyperquant.core.conf import names_in
from hyperquant.model import names
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.family import InEngine, family_of
from hyperquant.model.layer import Layer

_AS_USUAL = InEngine()


class EngineNames:
    """How one engine finds one model's layers."""

    def __init__(self, model: Checkpoint, engine: Engine) -> None:
        self._model = model
        self._facts = family_facts(model, engine)
        self._rejected_schemes = [*engine.rejected_schemes.items(), *self._facts.rejected_schemes.items()]
        self._fused_names = engine.fused_names
        self._splits_qkv = engine.splits_qkv or self._facts.splits_qkv

    def name_of(self, layer: Layer) -> str:
        """The name that the engine looks up for this layer. All of a block's experts have one name."""
        name = module_of(layer)
        if layer.part == "attention" and layer.function.fused == ("q", "k", "v") and not self._splits_qkv:
            name = f"{layer.parent}.{names.usual_leaf('attention', 'qkv')}"
        if layer.in_draft and self._facts.draft_module:
            name = f"{self._facts.draft_module}.{name.removeprefix(names.block_prefix(name))}"
        for pattern, replacement in self._facts.renamed.items():
            name = re.sub(pattern, replacement, name)
        return name.replace("{second_number}", str((self._model.block_count or 0) + (layer.block or 0)))

    def names_of(self, layer: Layer) -> list[str]:
        """That name, and that of any other layer which the engine fills with this one's weights."""
        found = [self.name_of(layer)]
        for pattern, replacement in self._facts.also_named.items():
            if layer.is_dense and re.search(pattern, layer.name):
                found.append(re.sub(pattern, replacement, layer.name))
        return found

    def override_names(self, layer: Layer) -> list[str]:
        """The names under which the engine looks for this layer's scheme. It needs them all."""
        if self._facts.splits_gate_up and layer.is_dense and layer.projection == "gate_up":
            parent = self.name_of(layer).rpartition(".")[0]
            return [f"{parent}.{names.usual_leaf('mlp', 'gate')}", f"{parent}.{names.usual_leaf('mlp', 'up')}"]
        return self.names_of(layer)

    def fused_name(self, layer: Layer) -> str | None:
        """The name of the fused layer that holds this one, if the engine finds its scheme under no other."""
        if not layer.is_dense or not layer.function.fused:
            return None
        for projection in (layer.projection, *layer.function.fused):
            if projection in self._fused_names:
                return f"{self.name_of(layer).rpartition('.')[0]}.{self._fused_names[projection]}"
        return None

    def exclusions_for(self, layer: Layer, draft_is_plain: bool) -> list[str]:
        """What `exclude` needs, beside the layer's own name, for the engine to leave the layer as it is."""
        entries = [name for name in self.names_of(layer) if name != module_of(layer)]
        for pattern, entry in self._facts.also_excluded.items():
            match = re.search(pattern, layer.name)
            # A draft head's entry leaves all of it unquantized.
            if match and (draft_is_plain or not layer.in_draft):
                entries.append(match.expand(entry))
        return entries

    def needs_quantized(self, layer: Layer) -> bool:
        """Whether the engine loads this layer only if it is quantized, whatever `exclude` says."""
        return _matches(layer, self._facts.no_exclusions)

    def needs_unquantized(self, layer: Layer) -> bool:
        """Whether the engine loads this layer only as it is in the source."""
        if names.matches(layer.name, self._facts.also_as_released):
            return False
        is_plain_in_draft = layer.in_draft and not layer.is_ordinary
        return layer.function.never_quantized or is_plain_in_draft or _matches(layer, self._facts.only_unquantized)

    def rejects(self, layer: Layer, scheme: str) -> bool:
        """Whether the engine cannot load this layer in a scheme in which it loads others."""
        if self._facts.builds_unread_kv and layer.projection == "q" and layer.block in self._model.blocks_sharing_kv:
            return True
        rejected = (schemes for pattern, schemes in self._rejected_schemes if fnmatchcase(layer.name, pattern))
        return any(names.matches(scheme, schemes) for schemes in rejected)

    def finds_rotation(self, layer: Layer) -> bool:
        """Whether the engine finds this layer's online rotation, for which it knows only the checkpoint's name."""
        has_own_name = self.names_of(layer) == [layer.name] and not self.ignores_override(layer)
        return has_own_name and not _matches(layer, self._facts.no_input_rotation)

    def ignores_override(self, layer: Layer) -> bool:
        """Whether the engine gives this layer the global scheme, whatever `layer_quant_config` says."""
        return _matches(layer, self._facts.no_overrides)

    def with_global_scheme(self, layers: Iterable[Layer]) -> list[Layer]:
        """Those of the layers on which it ignores overrides. In most families there are none to look for."""
        return list(filter(self.ignores_override, layers)) if self._facts.no_overrides else []


def family_facts(model: Checkpoint, engine: Engine) -> InEngine:
    """How the engine's code for this model differs from its code for others, in the format whose rules it has."""
    family = model.family or family_of(model.model_type)
    facts = family.engines.get(engine.name, _AS_USUAL) if family else _AS_USUAL
    if engine.format_name is None:
        return facts
    defaults = {key: getattr(_AS_USUAL, key) for key in engine.without_family_facts}
    return facts.model_copy(update=defaults).together_with(facts.in_format.get(engine.format_name, _AS_USUAL))


def with_family_rules(engine: Engine, model: Checkpoint) -> Engine:
    """The engine with the support matrix that holds for this model."""
    return engine.model_copy(update={"rules": family_facts(model, engine).rules + engine.rules})


def reads_kv_scales(model: Checkpoint, engine: Engine) -> bool:
    """Whether the engine's code for this model puts KV-cache scales wherever its attention needs them."""
    facts = family_facts(model, engine)
    if engine.kv_scales_in is not None and model.full_type not in engine.kv_scales_in:
        return False
    return facts.reads_kv_scales and not (facts.builds_unread_kv and model.blocks_sharing_kv)


def in_every_engine(model: Checkpoint, chosen: Engine) -> list[EngineNames]:
    """An export for the `chosen` engine carries the names of all, so that it can move from one to another."""
    format_name = chosen.format_name or catalog.default_format().name
    engines = [catalog.loader(name, format_name) for name in names_in("engines")]
    return [
        EngineNames(model, it) for it in engines if it.name == chosen.name or not family_facts(model, it).names_mislead
    ]


def excluded_names(layers: Iterable[Layer], engines: list[EngineNames], quantized: Iterable[Layer]) -> list[str]:
    """What a config lists to leave these layers unquantized: the checkpoint's names, and then the engines'."""
    draft_is_plain = not any(layer.in_draft for layer in quantized)
    own = []
    fused = []
    in_engines = []
    for layer in layers:
        own.append(layer.name)
        if layer.in_draft and layer.is_stacked:
            own.append(module_of(layer))
        if fused_name := names.name_when_fused(layer):
            fused.append(fused_name)
        for engine_names in engines:
            in_engines += engine_names.exclusions_for(layer, draft_is_plain)
    return own + fused + in_engines


def unquantized_for(anatomy: Anatomy, engines: Iterable[str]) -> set[Layer]:
    """The layers that could be quantized, but that one of these engines would then not load."""
    patterns: tuple[str, ...] = ()
    for engine in engines:
        if anatomy.family and engine in anatomy.family.engines:
            patterns += anatomy.family.engines[engine].only_unquantized
    return {layer for layer in anatomy.layers if _matches(layer, patterns)}


def module_of(layer: Layer) -> str:
    """The layer's name or, for an expert's, that of the module of all experts, which engines look up in its place."""
    if layer.expert:
        return layer.expert.module
    return layer.name


def global_scheme(engines: list[EngineNames], schemes: Mapping[Layer, str], usual: str) -> str:
    """The config's main scheme: that of the layers on which these engines ignore overrides, or else `usual`."""
    needed = {schemes[layer] for engine in engines for layer in engine.with_global_scheme(schemes)}
    return needed.pop() if len(needed) == 1 else usual


def _matches(layer: Layer, patterns: tuple[str, ...]) -> bool:
    return bool(patterns) and layer.is_ordinary and names.matches(layer.name, patterns)
