"""`hyperquant verify`: the main job's checks and an engine's rules, for a checkpoint made by anyone."""

from collections.abc import Iterator
from fnmatch import filter as matching
from pathlib import Path

from hyperquant.config.catalog import Engine, Gpu
from hyperquant.core.errors import Problem, some
from hyperquant.formats.findings import CheckReport
from hyperquant.formats.quark.as_loaded import misread_layers, unshared_scales
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.declaration import name_of, scheme_of
from hyperquant.formats.quark.online_rotation import unloadable_rotations
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.formats.quark.verify import verify
from hyperquant.model.anatomy import Anatomy, anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.planning import matrix, rules
from hyperquant.planning.selection import Selection
from hyperquant.schemes.storage import scale_suffix, scale_suffix_in

_NEED_A_SOURCE = (
    "that no tensor is lost, beyond what the index and the config show",
    "that the tokenizer, the generation config and the config are the source's",
    "that excluded tensors are unchanged",
    "that quantized weights are near the source's",
)


def check_checkpoint(
    folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None
) -> CheckReport | None:
    """Checks the Quark checkpoint in `folder` against its config and the rules of `engine` on `tp` GPUs.

    The checks that need a `source` or a `gpu` are listed as not checked when it is None. Returns None if the
    folder holds no Quark checkpoint.
    """
    export, damage = survey(folder)
    config = export.config.get("quantization_config") or {}
    if config.get("quant_method") != "quark":
        return None
    for key in ("export", "global_quant_config"):
        if not isinstance(config.get(key), dict):
            fault = Problem(f"config.json: quantization_config.{key}", "It is missing.", "Quantize the model again.")
            return CheckReport(False, (fault,), ("anything else, since the config is incomplete",), 0)
    if config["export"].get("weight_format") == "fake_quantized":
        fault = Problem(
            "config.json", "Its weights are fake-quantized floats.", "Export with weight_format=real_quantized."
        )
        return CheckReport(False, (fault,), ("anything else",), 0)

    contents = Contents(export, source)
    faults = (*damage, *verify(contents).faults, *_engine_faults(contents, engine, tp, gpu))
    not_checked = _skipped_checks(contents, engine, gpu)
    return CheckReport(not faults, faults, tuple(not_checked), len(contents.quantized))


def _skipped_checks(contents: Contents, engine: Engine, gpu: Gpu | None) -> list[str]:
    skipped = []
    if contents.source is None:
        for check in _NEED_A_SOURCE:
            skipped.append(f"{check} (needs --source)")
    elif contents.declared.rotated:
        skipped.append("that weights are near the source's, since an algorithm rotated them")
    elif contents.declared.rescaled:
        skipped.append("the size of each row and column of weights, since an algorithm rescaled them")

    unknown = [layer.name for layer in contents.quantized if layer.scheme is None]
    if unknown:
        skipped.append(f"the layout and weights of {some(unknown, 1)}, whose format is not one of ours")
    if gpu is None:
        skipped.append(f"that {engine.title} runs these schemes on your GPU (needs --gpu)")
    return skipped


def _engine_faults(contents: Contents, engine: Engine, tp: int, gpu: Gpu | None) -> Iterator[Problem]:
    export = contents.export
    anatomy = anatomy_of(unpacked(export))
    layers, selection = _declared_selection(contents, anatomy)
    main_scheme = name_of(scheme_of(contents.declared.cached_config))
    for problem in rules.check(rules.Subject(export, layers, selection, engine, tp, main_scheme)):
        yield Problem(engine.title, problem.message, f"Quantize it again: {problem.fix}")
    if engine.fuses_layers:
        yield from misread_layers(contents, anatomy, engine)
        yield from unshared_scales(contents, anatomy, engine)

    for pattern in export.in_engine(engine.name).rejected_tensors:
        rejected = matching(export.tensors, pattern)
        if rejected:
            message = f"{engine.title}'s loader for {export.model_type} does not know this name."
            fix = "Quantize it again with hyperquant, which writes the loader's names."
            yield Problem(some(rejected, 2), message, fix)

    yield from _misnamed_scales(contents, engine)
    yield from unloadable_rotations(contents, anatomy, engine)

    if gpu is None:
        return
    for scheme, kind in sorted(selection.used_schemes):
        rule = matrix.rule_for(engine, gpu, scheme, kind)
        if rule.support == "unsupported":
            message = f"{scheme} in {kind} layers is unsupported on {gpu.name}: {rule.why}."
            yield Problem(engine.title, message, f"See what runs there with `hyperquant plan gpu={gpu.name} model=…`.")


def _misnamed_scales(contents: Contents, engine: Engine) -> Iterator[Problem]:
    misnamed = []
    for layer in contents.quantized:
        suffix = scale_suffix_in(layer.tensors)
        if suffix and layer.scheme and layer.scheme.has_fp8_groups and suffix != scale_suffix(layer.scheme, engine):
            misnamed.append(f"{layer.name}.{suffix}")
    if misnamed:
        message = f"{engine.title} reads these scales as {engine.fp8_groups.scale}."
        fix = f"Quantize it again with engine={engine.name}, or name the engine that it was made for with --engine."
        yield Problem(some(misnamed, 1), message, fix)


def _declared_selection(contents: Contents, anatomy: Anatomy) -> tuple[tuple[Layer, ...], Selection]:
    """Returns the layers that an engine's rules can judge, and how the checkpoint quantizes them."""
    declared = contents.declared
    scheme_names = {layer.name: name_of(layer.scheme) for layer in contents.quantized}
    layers = []
    schemes = {}
    kv_layers = []
    q_layers = []
    for layer in anatomy.layers:
        if layer.name in scheme_names:
            scheme = scheme_names[layer.name]
            if scheme is None:
                # A layer in a format of unknown name cannot be judged, and must not pass for an excluded one.
                continue
            schemes[layer] = scheme
        layers.append(layer)
        if layer.is_dense and declared.caches(layer.name):
            kv_layers.append(layer)
        if declared.quantizes_attention and layer.projection == "q":
            q_layers.append(layer)
    return tuple(layers), Selection(schemes=schemes, kv_layers=tuple(kv_layers), q_layers=tuple(q_layers))
