"""Quark's own format, which vLLM and SGLang read."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu
from hyperquant.core.errors import Problem, RequestError
from hyperquant.formats.base import Format
from hyperquant.formats.checks import structure
from hyperquant.formats.findings import REQUANTIZE, CheckReport
from hyperquant.formats.quark.contents import Contents, QuarkConfig
from hyperquant.formats.scheme_choices import scheme_choices
from hyperquant.formats.shard_sizes import export_bytes
from hyperquant.formats.summary import Summary, summarize
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.expansion import declaration
from hyperquant.model.expansion.quark import rounds_as_its_scheme
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.model.locate import open_as_stored
from hyperquant.model.storage import INPUT_ROTATION, is_written, scale_suffix, stored_tensors
from hyperquant.planning.choices import Choices
from hyperquant.planning.online_rotation import SIZE, is_mxfp4
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan


class Quark(Format):
    def export_bytes(self, plan: Plan) -> int:
        return export_bytes(plan, partial(stored_as, plan))

    def problems(self, plan: Plan) -> Iterator[Problem]:
        """It can hold any layer in any scheme. What an engine then loads is for that engine's rules to say."""
        yield from ()

    def choices(self, plan: Plan, names: Names) -> Choices:
        return scheme_choices(plan, names, partial(stored_as, plan))

    def describe(self, model: str) -> Summary:
        checkpoint = open_as_stored(model)
        config = declaration(checkpoint)
        try:
            return summarize(checkpoint, QuarkConfig(config) if _is_quarks(config) else None)
        except (AttributeError, TypeError, ValueError):  # A damaged config is described by its method alone.
            return summarize(checkpoint, None)

    def contents(self, export: Checkpoint, source: Checkpoint) -> Contents | None:
        if not _is_quarks(export.config.get("quantization_config")):
            return None
        contents = Contents(export, source)
        if contents.shared_rotations:
            message = "Its layers share rotation matrices, which hyperquant cannot run."
            raise RequestError(Problem(export.name, message, "Export it with a matrix for each layer."))
        for layer in contents.quantized:
            if layer.scheme and not rounds_as_its_scheme(contents.declared.layer_config(layer.name)):
                message = "Its activations are rounded in a way that hyperquant cannot simulate."
                raise RequestError(Problem(layer.name, message, "Export it in one of Quark's named schemes."))
        return contents

    def misread_layers(self, folder: Path, engine: Engine) -> list[Problem]:
        export, _ = survey(folder)
        if not engine.fuses_layers or "quantization_config" not in export.config:
            return []
        return list(structure.misread_layers(Contents(export, None), engine))

    def check(
        self, folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None
    ) -> CheckReport | None:
        from hyperquant.formats.checks.report import check_report

        export, damage = survey(folder)
        if not _is_quarks(export.config.get("quantization_config")):
            return None
        config = export.config["quantization_config"]
        for key in ("export", "global_quant_config"):
            if not isinstance(config.get(key), dict):
                fault = Problem(f"config.json: quantization_config.{key}", "It is missing.", REQUANTIZE)
                return CheckReport(False, (fault,), ("anything else, since the config is incomplete",), 0)
        if config["export"].get("weight_format") == "fake_quantized":
            fix = "Export with weight_format=real_quantized."
            fault = Problem("config.json", "Its weights are fake-quantized floats.", fix)
            return CheckReport(False, (fault,), ("anything else",), 0)
        return check_report(Contents(export, source), damage, engine, tp, gpu)


FORMAT = Quark()


def _is_quarks(config: object) -> bool:
    return isinstance(config, dict) and config.get("quant_method") == "quark"


def stored_as(plan: Plan, layer: Layer, scheme_name: str, dtype: str) -> dict[str, Tensor]:
    """The headers of the tensors that we write for the layer, by the end of their names."""
    scheme = catalog.schemes()[scheme_name]
    scale_name = scale_suffix(scheme, catalog.engine(plan.request.engine))
    tensors = stored_tensors(scheme, layer.rows, layer.columns, dtype, scale_name)
    if layer in plan.rotated_inputs and is_mxfp4(scheme_name):
        tensors[INPUT_ROTATION] = Tensor("I8", (SIZE, SIZE))
    return {suffix: tensor for suffix, tensor in tensors.items() if is_written(layer, scheme, suffix)}
