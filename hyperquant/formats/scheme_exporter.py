"""What the formats have in common whose layers are in our schemes: Quark's and compressed-tensors."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from hyperquant.core.errors import Problem
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.report import file_faults, plan_faults
from hyperquant.formats.checks.values import check_piece
from hyperquant.formats.findings import Verification
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.pieces import Piece
from hyperquant.runtime.reader import Values


class SchemeExporter(ShardExporter):
    """Verifies with the checks that `hyperquant verify` makes of anyone's checkpoint, and against the plan."""

    contents_type: ClassVar[type[ExportContents]]

    @abstractmethod
    def own_faults(self, contents: Any) -> list[Problem]:
        """Returns the faults in what only this format stores."""

    def check_piece(self, export: Checkpoint, tensors: Values, piece: Piece, source: Values) -> Verification:
        contents = self.contents_type(export, self.plan.source, is_ours=True, source_layers=piece.layers)
        return check_piece(contents, tensors, source, self.context.devices.first)

    def check_files(self, folder: Path) -> list[Problem]:
        export, damage = survey(folder)
        contents = self.contents_type(export, self.plan.source, is_ours=True)
        return plan_faults([*damage, *file_faults(contents), *self.own_faults(contents)], contents, self.plan)
