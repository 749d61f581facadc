"""What an engine asks of a checkpoint beyond its schemes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem, some
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import EngineNames, family_facts, reads_kv_scales
from hyperquant.model.family import InEngine, SharedExperts
from hyperquant.model.layer import Layer
from hyperquant.model.names import as_pattern, matches
from hyperquant.model.storage import width_multiples
from hyperquant.planning.block_rows import pieces_of, shards_of
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.selection import Selection, name_one_of

_COUNTS_TO_SHARE = {
    "num_attention_heads": "attention heads",
    "mamba_n_heads": "Mamba heads",
    "intermediate_size": "MLP channels",
    "moe_intermediate_size": "expert channels",
}


@dataclass(frozen=True)
class Subject:
    """A checkpoint, planned or written, on its way to an engine."""

    model: Checkpoint
    layers: tuple[Layer, ...]
    """They may be condensed, if the selection is too."""
    selection: Selection
    engine: Engine
    tp: int
    main_scheme: str | None = None
    """The scheme from which the others are overrides, if it is known."""

    @property
    def schemes(self) -> Mapping[Layer, str]:
        return self.selection.stored

    @property
    def family_facts(self) -> InEngine:
        """How the engine's code for this model differs from its code for others."""
        return family_facts(self.model, self.engine)


def check(subject: Subject) -> Iterator[Problem]:
    """Yields each of the engine's rules that the checkpoint breaks."""
    yield from _model_class(subject)
    if subject.engine.fuses_layers:
        yield from _fused_layers(subject)
        yield from _unreachable_layers(subject)
    # A format with schemes of its own has its own rules for their widths.
    if set(subject.schemes.values()) <= catalog.schemes().keys():
        yield from _widths(subject)
        yield from _heads(subject)
        yield from _mamba_groups(subject)
        yield from _input_scales(subject)
        yield from _expert_schemes(subject)
        yield from _layer_schemes(subject)
        yield from _shared_experts(subject)
        yield from _fp8_groups(subject)
    yield from _head_and_routers(subject)
    yield from _cache_scales(subject)
    if subject.main_scheme is not None:
        yield from _overrides(subject, subject.main_scheme)


def misfit(model: Checkpoint, layer: Layer, scheme: str, tp: int) -> str | None:
    """Why the scheme's groups, blocks or packed words do not divide the layer or its shards. None if they do."""
    row_multiple, column_multiple = width_multiples(catalog.schemes()[scheme], layer.kind == "experts")
    row_shards, column_shards = shards_of(layer, tp)
    sides = [("input", layer.columns, column_shards, column_multiple), ("output", layer.rows, row_shards, row_multiple)]
    block_height = catalog.schemes()[scheme].rows_per_scale
    if block_height > 1:
        sides += [(*piece, block_height) for piece in pieces_of(model, layer, tp)]
    for side, width, shards, multiple in sides:
        if width % multiple:
            return f"the {side} width {width} does not divide by {multiple}"
        if multiple > 1 and width % (multiple * shards):
            shard = f"{width / shards:g} a shard at tp={tp}"
            return f"the {side} width {width}, which is {shard}, does not divide by {multiple}"
    return None


def head_misfit(model: Checkpoint, tp: int) -> str | None:
    """The heads or channels that `tp` GPUs cannot share, such as "9 attention heads". None if they can share all."""
    for key, what in _COUNTS_TO_SHARE.items():
        count = model.setting(key)
        if isinstance(count, int) and count % tp:
            return f"{count} {what}"
    kv_heads = model.setting("num_key_value_heads")
    if isinstance(kv_heads, int) and kv_heads % tp and tp % kv_heads:
        return f"{kv_heads} KV heads"
    return None


def mamba_misfit(model: Checkpoint, layer: Layer, scheme: str, engine: Engine, tp: int) -> bool:
    """Whether this is Mamba's input layer, in a scheme that the engine cannot cut when GPUs must share a group."""
    if not _copies_mamba_groups(model, tp) or (layer.part, layer.projection) != ("mixer", "input"):
        return False
    return not matches(scheme, engine.with_copied_mamba_groups)


def rejects_experts(model: Checkpoint, scheme: str, engine: Engine) -> bool:
    """Whether the engine cannot load this model's experts in a scheme in which it loads other models'."""
    return matches(scheme, family_facts(model, engine).rejected_expert_schemes)


def mixes_badly(scheme: str, engine: Engine) -> bool:
    """Whether the engine loads experts in this scheme only beside layers that are packed alike."""
    return matches(scheme, engine.unmixed_expert_schemes)


def rejects_input_scale(model: Checkpoint, layer: Layer, scheme: str, engine: Engine) -> bool:
    """Whether the scheme gives this layer a static input scale, which the engine's code for the model dies on."""
    facts = catalog.schemes()[scheme]
    if not facts.static or facts.two_stage:
        return False
    return matches(f"{layer.name}.input_scale", family_facts(model, engine).rejected_tensors)


def _copies_mamba_groups(model: Checkpoint, tp: int) -> bool:
    groups = model.setting("mamba_n_groups") or model.setting("n_groups")
    return isinstance(groups, int) and groups % tp != 0


def _model_class(subject: Subject) -> Iterator[Problem]:
    engine = subject.engine
    full_type = subject.model.full_type
    for pattern, why in engine.unloadable.items():
        if fnmatchcase(full_type, pattern):
            yield Problem("engine", f"{engine.title} cannot load {full_type}: {why}.", "Choose another engine.")
    architectures = subject.model.config.get("architectures") or ()
    if engine.architectures and architectures and set(engine.architectures).isdisjoint(architectures):
        yield Problem("engine", f"{engine.title} has no class for {some(architectures)}.", "Choose another engine.")

    if matches(full_type, engine.through_transformers) and not engine.loads_through_transformers:
        message = f"{engine.title} builds {full_type} from transformers' code, and cannot load this format that way."
        yield Problem("recipe.export.format", message, "Set recipe.export.format=safetensors, or use engine=vllm.")


def _fused_layers(subject: Subject) -> Iterator[Problem]:
    mixed = defaultdict(list)
    for layers in in_fused_groups(subject.layers):
        examples = {subject.schemes.get(layer, "excluded"): layer for layer in layers}
        if len(examples) > 1 and (group := layers[0].fused_group):
            mixed[group.title].append(_in_contrast(examples))

    for title, cases in mixed.items():
        message = f"{subject.engine.title} fuses {title}, which must share one scheme: {some(cases, 1)}."
        yield Problem("recipe.layers", message, "Give them all one scheme, or exclude them all.")


def _in_contrast(examples: Mapping[str, Layer]) -> str:
    return " but ".join(f"{layer.name} is {scheme}" for scheme, layer in examples.items())


def _unreachable_layers(subject: Subject) -> Iterator[Problem]:
    """The layers that the engine does not look up in the config."""
    engine_names = EngineNames(subject.model, subject.engine)
    engine, model_type = subject.engine.title, subject.model.model_type
    excluded = []
    always_plain = []
    examples = {}
    patterns = {}
    for layer in subject.layers:
        scheme = subject.schemes.get(layer)
        if scheme is None and engine_names.needs_quantized(layer):
            excluded.append(layer)
        elif scheme is not None and engine_names.needs_unquantized(layer):
            always_plain.append(layer)
        elif scheme is not None and engine_names.ignores_override(layer):
            examples[scheme] = layer
            patterns[layer.leaf] = f"*{layer.leaf}"

    if excluded:
        message = f"{engine} cannot load a quantized {model_type} with {name_one_of(excluded)} unquantized."
        yield Problem("recipe.exclude_layers", message, "Quantize them too, or choose another engine.")
    if always_plain:
        message = f"{engine} loads {name_one_of(always_plain)} only unquantized."
        yield Problem("recipe.layers", message, "Exclude them.")
    if len(examples) > 1:
        ends = ", ".join(patterns.values())
        message = f"{engine} reads one scheme for all of {ends} in {model_type}: {_in_contrast(examples)}."
        yield Problem("recipe.layers", message, "Give one scheme to all of them that are quantized.")


def _mamba_groups(subject: Subject) -> Iterator[Problem]:
    engine = subject.engine
    if not _copies_mamba_groups(subject.model, subject.tp):
        return
    where = f"at tp={subject.tp}, which does not divide the model's Mamba groups"
    if not engine.with_copied_mamba_groups:
        yield Problem("tp", f"{engine.title} loads no quantized model {where}.", "Use tp=1, or another engine.")
        return
    for layer, scheme in subject.schemes.items():
        if mamba_misfit(subject.model, layer, scheme, engine, subject.tp):
            fix = f"Use tp=1, or a scheme such as {engine.with_copied_mamba_groups[0]}, or exclude '*.{layer.leaf}'."
            yield Problem("tp", f"{engine.title} cannot load {layer.name} in {scheme} {where}.", fix)
            return


def _input_scales(subject: Subject) -> Iterator[Problem]:
    if not subject.family_facts.rejected_tensors:
        return
    for layer, name in subject.schemes.items():
        if rejects_input_scale(subject.model, layer, name, subject.engine):
            message = f"{subject.engine.title} cannot load {name}'s input scales for {subject.model.model_type}."
            yield Problem("recipe.scheme", message, "Use a scheme with dynamic activations, such as ptpc_fp8.")
            return


def _expert_schemes(subject: Subject) -> Iterator[Problem]:
    others = sorted(scheme for scheme in set(subject.schemes.values()) if not mixes_badly(scheme, subject.engine))
    for scheme, kind in sorted(subject.selection.used_schemes):
        if kind == "experts" and others and mixes_badly(scheme, subject.engine):
            message = f"{subject.engine.title} cannot load experts in {scheme} beside {others[0]}."
            yield Problem("recipe.layers", message, f"Give the other layers {scheme} too, or exclude them.")
        if kind == "experts" and rejects_experts(subject.model, scheme, subject.engine):
            message = f"{subject.engine.title} cannot load the experts of {subject.model.model_type} in {scheme}."
            fix = "Give them a scheme such as mxfp4 or ptpc_fp8."
            if rejects_experts(subject.model, "mxfp4", catalog.engine(subject.engine.name)):
                fix = "Choose another engine."
            elif subject.engine.format_name:
                fix = "Exclude '*.experts', or set recipe.export.format=safetensors."
            yield Problem("recipe.scheme", message, fix)


def _layer_schemes(subject: Subject) -> Iterator[Problem]:
    engine_names = EngineNames(subject.model, subject.engine)
    rejected = defaultdict(list)
    for layer, scheme in subject.schemes.items():
        if engine_names.rejects(layer, scheme):
            rejected[scheme].append(layer)
    for scheme, layers in rejected.items():
        message = f"{subject.engine.title} cannot load {name_one_of(layers)} of {subject.model.model_type} in {scheme}."
        other = "sglang" if subject.engine.name == "vllm" else "vllm"
        fix = f"Add 'recipe.exclude_layers=[{','.join(_patterns_of(layers, subject))}]', or use engine={other}."
        yield Problem("recipe.scheme", message, fix)


def _patterns_of(layers: list[Layer], subject: Subject) -> list[str]:
    """Names the layers and those fused with them, by one pattern for all blocks if no other layer fits it."""
    groups = {layer.fused_group or layer for layer in layers}
    meant = [layer.name for layer in subject.layers if (layer.fused_group or layer) in groups]
    others = {as_pattern(layer.name) for layer in subject.schemes if layer.name not in meant}
    return list(dict.fromkeys(name if as_pattern(name) in others else as_pattern(name) for name in meant))


def _shared_experts(subject: Subject) -> Iterator[Problem]:
    """An engine may run a block's shared experts and its routed ones as one layer."""
    rejected = subject.family_facts.rejected_shared_experts
    routed = {}
    shared = defaultdict(set)
    for layer in subject.layers if rejected else ():
        place = "the draft head" if layer.in_draft else f"block {layer.block}"
        if layer.part == "experts":
            routed[place] = subject.schemes.get(layer)
        elif layer.part == "shared_experts":
            shared[place].add(subject.schemes.get(layer))

    for place, used in shared.items():
        scheme = routed.get(place)
        differences: list[SharedExperts] = []
        if used == {None} and scheme:
            differences.append("excluded")
        if None in used and len(used) > 1:
            differences.append("partly excluded")
        if used - {None, scheme}:
            differences.append("in another scheme" if scheme else "quantized alone")
        for difference in differences:
            if difference in rejected:
                message = (
                    f"{subject.engine.title} runs the shared experts of {subject.model.model_type} together with the "
                    f"routed ones, but in {place} they are {difference}."
                )
                yield Problem("recipe.layers", message, "Give experts and shared_experts one scheme.")
                return


def _widths(subject: Subject) -> Iterator[Problem]:
    misfits = defaultdict(list)
    for layer, scheme in subject.schemes.items():
        reason = misfit(subject.model, layer, scheme, subject.tp)
        if reason:
            misfits[scheme, reason].append(layer)

    for (scheme, reason), layers in misfits.items():
        fitting = _other_group_size(subject, scheme)
        fixes = [f"use {fitting}"] if fitting else []
        if subject.tp > 1:
            fixes.append("choose another tp")
        fixes.append(f"exclude '*{layers[0].leaf}'")
        fix = ", or ".join(fixes)
        message = f"{scheme} does not fit {name_one_of(layers)}: {reason}."
        yield Problem("recipe.scheme", message, f"{fix[0].upper()}{fix[1:]}.")


def _other_group_size(subject: Subject, scheme: str) -> str | None:
    """A scheme with the same type of weights, whose groups divide every layer."""
    weights = catalog.schemes()[scheme].weights
    if weights == "fp8_e4m3":
        # It fits any width, and runs on more GPUs than FP8 in smaller groups does.
        return "ptpc_fp8"
    for name, other in catalog.schemes().items():
        is_alike = other.weights == weights and other.group_size
        if is_alike and not any(misfit(subject.model, layer, name, subject.tp) for layer in subject.schemes):
            return name
    return None


def _fp8_groups(subject: Subject) -> Iterator[Problem]:
    engine, schemes = subject.engine, catalog.schemes()
    fix = "Use ptpc_fp8, or engine=vllm."
    model_type = subject.model.setting("model_type")
    for scheme in dict.fromkeys(subject.schemes.values()):
        if schemes[scheme].has_fp8_groups and model_type in engine.fp8_groups.lost_in:
            message = f"{engine.title}'s loader for {model_type} drops the scales of {scheme}, with no error."
            yield Problem("recipe.scheme", message, fix)
    if engine.fp8_groups.short_blocks:
        return
    if short := [layer for layer, name in subject.schemes.items() if layer.rows % schemes[name].rows_per_scale]:
        message = f"{engine.title} cannot load a layer whose last block is short: {name_one_of(short)}."
        yield Problem("recipe.scheme", message, fix)


def _heads(subject: Subject) -> Iterator[Problem]:
    reason = head_misfit(subject.model, subject.tp)
    if reason:
        sizes = [str(tp) for tp in (1, 2, 3, 4, 6, 8, 16) if not head_misfit(subject.model, tp)]
        message = f"The model's {reason} cannot be shared among {subject.tp} GPUs."
        yield Problem("tp", message, f"Use tp={' or '.join(sizes)}.")


def _head_and_routers(subject: Subject) -> Iterator[Problem]:
    engine = subject.engine
    loads_routers = engine.quantized_routers or subject.family_facts.quantized_routers
    for role, is_loaded in (("head", engine.quantized_head), ("router", loads_routers)):
        names = [layer.name for layer in subject.schemes if layer.role == role]
        if names and not is_loaded:
            message = f"{engine.title} cannot load a quantized {role} for {subject.model.model_type}: {some(names, 1)}."
            yield Problem("recipe.layers", message, "Leave it out of recipe.layers, or use engine=transformers.")


def _cache_scales(subject: Subject) -> Iterator[Problem]:
    engine = subject.engine
    selection = subject.selection
    read = engine.kv_projections
    unread = {layer.leaf for layer in selection.kv_layers if read and layer.projection not in read}
    if unread or (selection.kv_layers and not reads_kv_scales(subject.model, engine)):
        scales = f"KV-cache scales on {some(unread)}" if unread else "KV-cache scales"
        message = f"{engine.title} does not read {scales} for {subject.model.model_type}."
        yield Problem("recipe.kv_cache", message, "Set recipe.kv_cache=null.")

    if selection.q_layers and not selection.kv_layers:
        yield Problem("recipe.attention", "FP8 attention needs an FP8 KV cache.", "Set recipe.kv_cache=fp8.")
    q_schemes = {subject.schemes[layer] for layer in selection.q_layers if layer in subject.schemes}
    if len(q_schemes) > 1:
        message = "Engines read FP8 attention only if every q projection has the same scheme."
        yield Problem("recipe.attention", message, "Set recipe.attention=null, or drop the override.")


def _overrides(subject: Subject, main: str) -> Iterator[Problem]:
    engine = subject.engine
    names = [layer.name for layer in subject.selection.kv_layers if subject.schemes.get(layer, main) != main]
    if names and not engine.overrides_with_kv_cache:
        message = f"{engine.title} refuses KV-cache scales with an override on attention: {some(names, 1)}."
        yield Problem("recipe.kv_cache", message, f"Set recipe.kv_cache=null, or leave attention in {main}.")

    for layer, scheme in subject.schemes.items():
        if scheme != main and layer.kind == "experts" and matches(scheme, engine.expert_schemes_as_main):
            message = f"{engine.title} would give experts in {scheme} the inputs of the main scheme, {main}."
            yield Problem("recipe.layers", message, f"Give all experts {scheme}, or use engine=vllm.")
            return
