"""The format of the compressed-tensors package, which vLLM, SGLang and transformers load without Quark."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.formats import shard_sizes
from hyperquant.formats.base import Format
from hyperquant.formats.compressed_tensors import in_transformers, layout
from hyperquant.formats.compressed_tensors.contents import CompressedConfig, Contents, is_declared
from hyperquant.formats.findings import CheckReport
from hyperquant.formats.scheme_choices import scheme_choices
from hyperquant.formats.summary import Summary, summarize
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.model.locate import open_as_stored
from hyperquant.planning.choices import Choices
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan

_WITHIN_ROUNDING = "that each weight is within rounding of the source's, since nothing says which algorithms moved them"


class CompressedTensors(Format):
    def export_bytes(self, plan: Plan) -> int:
        names = chain.from_iterable(map(layout.cache_scale_names, plan.selection.kv_layers))
        cache_scales = dict.fromkeys(names, Tensor(plan.source.dtype, (1,)))
        return shard_sizes.export_bytes(plan, stored_as) + shard_sizes.file_bytes(cache_scales)

    def problems(self, plan: Plan) -> Iterator[Problem]:
        yield from super().problems(plan)
        yield from _partial_cache(plan)
        yield from in_transformers.problems(plan.request.loader, plan.source, plan.anatomy.layers, plan.selection)

    def choices(self, plan: Plan, names: Names) -> Choices:
        return scheme_choices(plan, names, stored_as)

    def describe(self, model: str) -> Summary | None:
        checkpoint = open_as_stored(model)
        if not is_declared(checkpoint):
            return None
        try:
            return summarize(checkpoint, CompressedConfig(checkpoint.config["quantization_config"]))
        except ValueError:  # A config that we cannot read is described by its method alone.
            return summarize(checkpoint, None)

    def contents(self, export: Checkpoint, source: Checkpoint) -> Contents | None:
        if not is_declared(export):
            return None
        contents = Contents(export, source)
        if fault := contents.config_fault():
            raise RequestError(fault)
        return contents

    def check(
        self, folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None
    ) -> CheckReport | None:
        from hyperquant.formats.checks.report import check_report

        export, damage = survey(folder)
        if not is_declared(export):
            return None
        contents = Contents(export, source)
        if fault := contents.config_fault():
            return CheckReport(False, (fault,), ("anything else",), 0)
        report = check_report(contents, damage, catalog.loader(engine.name, "compressed_tensors"), tp, gpu)
        if source and not contents.declared.lists_algorithms and contents.their_algorithms is None:
            return replace(report, not_checked=(_WITHIN_ROUNDING, *report.not_checked))
        return report


def _partial_cache(plan: Plan) -> Iterator[Problem]:
    """The config has one `kv_cache_scheme`, which holds for the keys and values of every block."""
    cached = set(plan.selection.kv_layers)
    if not cached:
        return
    others = plan.anatomy.with_keys_and_values(it for it in plan.anatomy.layers if it.is_dense and it not in cached)
    left_out = [it.name for it in others if it.role == "attention" and it.projection in ("k", "v") and it not in cached]
    if left_out:
        message = f"It leaves out {some(left_out, 2)}, but compressed-tensors needs KV-cache scales in every block."
        fix = "Set 'recipe.template.kv_layers=[]' for all blocks, or recipe.kv_cache=null for none."
        yield Problem("recipe.template.kv_layers", message, fix)


def stored_as(layer: Layer, scheme_name: str, dtype: str) -> dict[str, Tensor]:
    """The headers of the tensors that we write for the layer, by the end of their names."""
    return layout.stored_tensors(catalog.schemes()[scheme_name], layer.rows, layer.columns, dtype)


FORMAT = CompressedTensors()
