"""`hyperquant verify`: the main job's checks and an engine's rules, for a checkpoint made by anyone."""

from collections.abc import Iterator
from pathlib import Path

from hyperquant.config.catalog import Engine, Gpu
from hyperquant.core.errors import Problem, some
from hyperquant.formats.checks.report import check_report
from hyperquant.formats.findings import CheckReport
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.online_rotation import unloadable_rotations
from hyperquant.formats.quark.verify import verify
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.schemes.storage import scale_suffix, scale_suffix_in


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
    faults = [*damage, *verify(contents).faults]
    faults += _misnamed_scales(contents, engine)
    faults += unloadable_rotations(contents, engine)
    return check_report(contents, faults, engine, tp, gpu)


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
