"""What an engine asks of a checkpoint beyond its schemes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem, some
from hyperquant.model.anatomy import Layer
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.selection import Selection
from hyperquant.schemes.storage import width_multiples

_FUSED = {"q_proj": "q, k and v", "k_proj": "q, k and v", "v_proj": "q, k and v"}
_FUSED |= {"gate_proj": "gate and up", "up_proj": "gate and up"}
_FUSED |= dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "q_a and kv_a")
_REPLICATED = re.compile(r"q_a_proj|kv_a_proj_with_mqa")


@dataclass(frozen=True)
class Subject:
    """A checkpoint, planned or written, on its way to an engine."""

    model: Checkpoint
    layers: tuple[Layer, ...]
    selection: Selection
    engine: Engine
    tp: int

    @property
    def schemes(self) -> Mapping[Layer, str]:
        return self.selection.schemes


def check(subject: Subject) -> Iterator[Problem]:
    of_quark = set(subject.schemes.values()) <= catalog.schemes().keys()
    for rule in (_fused_layers, *((_widths, _heads) if of_quark else ()), _head_and_routers, _cache_scales):
        yield from rule(subject)


def fused_group(layer: Layer) -> tuple[str, str] | None:
    """The kind and the module of the layers that engines run as one."""
    if layer.role == "expert" and layer.expert:
        return "a block's experts", layer.expert[0]
    return (_FUSED[layer.leaf], layer.parent) if layer.role == "dense" and layer.leaf in _FUSED else None


def _fused_layers(subject: Subject) -> Iterator[Problem]:
    groups = defaultdict(list)
    for layer in subject.layers if subject.engine.fuses_layers else ():
        if group := fused_group(layer):
            groups[group].append(layer)
    mixed = defaultdict(list)
    for (kind, _), layers in groups.items():
        example_of = {subject.schemes.get(layer, "excluded"): layer.name for layer in layers}
        if len(example_of) > 1:
            mixed[kind].append(" but ".join(f"{name} is {scheme}" for scheme, name in example_of.items()))
    for kind, cases in mixed.items():
        message = f"{subject.engine.title} fuses {kind}, which must share one scheme: {some(cases, 1)}."
        yield Problem("recipe.layers", message, "Give them all one scheme, or exclude them all.")


def _widths(subject: Subject) -> Iterator[Problem]:
    misfits = defaultdict(list)
    for layer, scheme in subject.schemes.items():
        if reason := misfit(layer, scheme, subject.tp):
            misfits[scheme, reason].append(layer)
    for (scheme, reason), layers in misfits.items():
        kind = catalog.schemes()[scheme].weights
        others = [name for name, other in catalog.schemes().items() if other.weights == kind and other.group_size]
        fitting = [name for name in others if not any(misfit(layer, name, subject.tp) for layer in subject.schemes)]
        ways = [f"use {fitting[0]}"] * bool(fitting) + ["choose another tp"] * (subject.tp > 1)
        fix = ", or ".join([*ways, f"exclude '*{layers[0].leaf}'"])
        message = f"{scheme} does not fit {some((layer.name for layer in layers), 1)}: {reason}."
        yield Problem("recipe.scheme", message, f"{fix[0].upper()}{fix[1:]}.")


def misfit(layer: Layer, scheme: str, tp: int) -> str | None:
    """Why the scheme's groups or packed words do not divide the layer, or one of its shards."""
    row_multiple, column_multiple = width_multiples(catalog.schemes()[scheme])
    if layer.role == "router" or _REPLICATED.fullmatch(layer.leaf):
        tp = 1
    cut_columns = layer.writes_residual
    # k and v are copied, not cut, when there are more GPUs than their heads.
    row_shards = 1 if cut_columns or layer.leaf in ("k_proj", "v_proj") else tp
    for side, width, shards, multiple in (
        ("input", layer.columns, tp if cut_columns else 1, column_multiple),
        ("output", layer.rows, row_shards, row_multiple),
    ):
        if multiple > 1 and width % (multiple * shards):
            shard = f", which is {width / shards:g} a shard at tp={tp}," if width % multiple == 0 else ""
            return f"the {side} width {width}{shard} does not divide by {multiple}"
    return None


def _heads(subject: Subject) -> Iterator[Problem]:
    if reason := head_misfit(subject.model, subject.tp):
        sizes = [str(tp) for tp in (1, 2, 3, 4, 6, 8, 16) if not head_misfit(subject.model, tp)]
        yield Problem(
            "tp",
            f"The model's {reason} cannot be shared among {subject.tp} GPUs.",
            f"Use tp={' or '.join(sizes)}.",
        )


def head_misfit(model: Checkpoint, tp: int) -> str | None:
    for key, what in (
        ("num_attention_heads", "attention heads"),
        ("mamba_n_heads", "Mamba heads"),
        ("intermediate_size", "MLP channels"),
        ("moe_intermediate_size", "expert channels"),
    ):
        if isinstance(count := model.setting(key), int) and count % tp:
            return f"{count} {what}"
    kv_heads = model.setting("num_key_value_heads")
    return f"{kv_heads} KV heads" if isinstance(kv_heads, int) and kv_heads % tp and tp % kv_heads else None


def _head_and_routers(subject: Subject) -> Iterator[Problem]:
    engine = subject.engine
    for role, model_types in (("head", engine.quantized_head), ("router", engine.quantized_routers)):
        names = [layer.name for layer in subject.schemes if layer.role == role]
        if names and not _covers(model_types, subject.model):
            message = f"{engine.title} cannot load a quantized {role} for {subject.model.model_type}: {some(names, 1)}."
            yield Problem("recipe.layers", message, "Leave it out of recipe.layers, or use engine=transformers.")


def _cache_scales(subject: Subject) -> Iterator[Problem]:
    engine, selection = subject.engine, subject.selection
    unread = {layer.leaf for layer in selection.kv_layers if engine.kv_layers and layer.leaf not in engine.kv_layers}
    if unread or (selection.kv_layers and _covers(engine.no_kv_scales, subject.model)):
        place = f" on {some(unread)}" if unread else ""
        message = f"{engine.title} does not read KV-cache scales{place} for {subject.model.model_type}."
        yield Problem("recipe.kv_cache", message, "Set recipe.kv_cache=null.")
    if selection.q_layers and not selection.kv_layers:
        yield Problem("recipe.attention", "FP8 attention needs an FP8 KV cache.", "Set recipe.kv_cache=fp8.")
    if len({subject.schemes.get(layer) for layer in selection.q_layers} - {None}) > 1:
        message = "Engines read FP8 attention only if every q projection has the same scheme."
        yield Problem("recipe.attention", message, "Set recipe.attention=null, or drop the override.")


def _covers(model_types: Iterable[str], model: Checkpoint) -> bool:
    return not {"*", model.model_type}.isdisjoint(model_types)
