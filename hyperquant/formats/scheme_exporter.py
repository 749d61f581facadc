"""What the formats have in common whose layers are in our schemes: Quark's and compressed-tensors."""

from pathlib import Path
from typing import Any, ClassVar

from hyperquant.core.errors import Problem
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.report import plan_faults
from hyperquant.formats.checks.values import check_piece
from hyperquant.formats.findings import Verification
from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.pieces import Piece
from hyperquant.quantize.executor import Executor
from hyperquant.runtime.reader import Values


class SchemeExporter(ShardExporter):
    """Verifies with the checks that `hyperquant verify` makes of anyone's checkpoint, and against the plan."""

    contents_type: ClassVar[type[ExportContents]]

    def algorithm_configs(self, executor: Executor) -> list[Any]:
        """For each of the executor's algorithms that verification must allow for, Quark's config of the closest."""
        configs = (algorithm.quark_config() for algorithm in executor.algorithms)
        return [config for config in configs if config is not None]

    def decoder(self, export: Checkpoint) -> SchemeDecoder:
        return SchemeDecoder(self.contents_type(export, None), self.plan)

    def check_piece(self, export: Checkpoint, tensors: Values, piece: Piece, source: Values) -> Verification:
        contents = self.contents_type(export, self.plan.source, is_ours=True, source_layers=piece.layers)
        return check_piece(contents, tensors, source, self.context.devices.first)

    def check_files(self, folder: Path) -> list[Problem]:
        export, damage = survey(folder)
        return plan_faults(self.contents_type(export, self.plan.source, is_ours=True), damage, self.plan)
