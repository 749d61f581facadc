"""`hyperquant verify`: the main job's checks and an engine's rules, for a checkpoint made by anyone."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path

from hyperquant.config.catalog import Engine, Gpu
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.formats.quark.declaration import name_of
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.formats.quark.verify import Contents, verify
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.planning import matrix, rules
from hyperquant.planning.selection import Selection
from hyperquant.planning.verdict import used_schemes

_NEED_A_SOURCE = (
    "that no tensor is lost, beyond what the index and the config show",
    "that the tokenizer, the generation config and the config are the source's",
    "that excluded tensors are unchanged",
    "that quantized weights are near the source's",
)


@dataclass(frozen=True)
class Audit:
    ok: bool
    faults: tuple[Problem, ...]
    not_checked: tuple[str, ...]
    quantized_layers: int


def audit(folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None) -> Audit:
    export, damage = survey(folder)
    config = export.config.get("quantization_config") or {}
    if config.get("quant_method") != "quark":
        raise RequestError(
            Problem(str(folder), "It is not a Quark checkpoint.", "See what it is with `hyperquant inspect`.")
        )
    if missing := [key for key in ("export", "global_quant_config") if not isinstance(config.get(key), dict)]:
        fault = Problem(f"config.json: quantization_config.{missing[0]}", "It is missing.", "Quantize the model again.")
        return Audit(False, (fault,), ("anything else, since the config is incomplete",), 0)
    if config["export"].get("weight_format") == "fake_quantized":
        fault = Problem(
            "config.json", "Its weights are fake-quantized floats.", "Export with weight_format=real_quantized."
        )
        return Audit(False, (fault,), ("anything else",), 0)

    contents = Contents(export, source)
    faults = (*damage, *verify(contents).faults, *_engine_faults(contents, engine, tp, gpu))
    not_checked = [f"{check} (needs --source)" for check in _NEED_A_SOURCE if source is None]
    if source and contents.declared.rotated:
        not_checked.append("that weights are near the source's, since an algorithm rotated them")
    elif source and contents.declared.rescaled:
        not_checked.append("the size of each row and column of weights, since an algorithm rescaled them")
    if unknown := [layer.name for layer in contents.quantized if layer.scheme is None]:
        not_checked.append(f"the layout and weights of {some(unknown, 1)}, whose format is not one of ours")
    if gpu is None:
        not_checked.append(f"that {engine.title} runs these schemes on your GPU (needs --gpu)")
    return Audit(not faults, faults, tuple(not_checked), len(contents.quantized))


def _engine_faults(contents: Contents, engine: Engine, tp: int, gpu: Gpu | None) -> Iterator[Problem]:
    export, declared = contents.export, contents.declared
    layers = anatomy_of(unpacked(export)).layers
    named = {layer.name: name_of(layer.scheme) for layer in contents.quantized}
    # A layer in a format of unknown name cannot be judged, and must not pass for an excluded one.
    layers = tuple(layer for layer in layers if named.get(layer.name, "excluded"))
    selection = Selection(
        schemes={layer: scheme for layer in layers if (scheme := named.get(layer.name))},
        kv_layers=tuple(layer for layer in layers if layer.role == "dense" and declared.caches(layer.name)),
        q_layers=tuple(layer for layer in layers if declared.quantizes_attention and layer.leaf == "q_proj"),
    )
    for problem in rules.check(rules.Subject(export, layers, selection, engine, tp)):
        yield Problem(engine.title, problem.message, f"Quantize it again: {problem.fix}")
    for pattern in engine.rejected_tensors.get(export.model_type, ()):
        if names := matching(export.tensors, pattern):
            message = f"{engine.title}'s loader for {export.model_type} does not know this name."
            yield Problem(
                some(names, 2), message, "Quantize it again with hyperquant, which writes the loader's names."
            )
    for scheme, kind in sorted(used_schemes(selection)) if gpu else ():
        assert gpu is not None
        if (rule := matrix.rule_for(engine, gpu, scheme, kind)).support == "unsupported":
            message = f"{scheme} in {kind} layers is unsupported on {gpu.name}: {rule.why}."
            yield Problem(engine.title, message, f"See what runs there with `hyperquant plan gpu={gpu.name} model=…`.")
