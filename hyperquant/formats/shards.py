"""What formats have in common that are a folder of safetensors shards, as transformers reads."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hyperquant.core.errors import Problem
from hyperquant.core.files import remove_hidden_files, write_whole
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.report import plan_faults
from hyperquant.formats.checks.values import check_piece
from hyperquant.formats.exporter import Exporter, StreamedPair
from hyperquant.formats.findings import Verification
from hyperquant.formats.kept_files import copy_files, without_paths
from hyperquant.formats.one_pass import OnePass
from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.formats.shard_writer import require_on_disk
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import CONFIG, INDEX
from hyperquant.model.folder import read_folder, read_header, survey
from hyperquant.model.pieces import Piece, as_one, pieces_of
from hyperquant.quantize.executor import Executor, RoundWeights
from hyperquant.quantize.quantized import QuantizedPiece
from hyperquant.runtime.reader import Values, names_by_block, read_tensors
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.text.tokens import Sample


class ShardExporter(StreamedPair, Exporter):
    """Writes what the executor returns. A subclass says how that is declared in config.json, decoded and verified."""

    can_verify_later = True
    round_weights: RoundWeights | None = None
    """Set this for schemes that Quark lacks."""
    _layer_errors: dict[str, float] | None = None
    """What the pass has measured, if this exporter has written the export."""

    @abstractmethod
    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        """What goes under that key in config.json."""

    @abstractmethod
    def decoder(self, export: Checkpoint) -> Decoder:
        """What turns this export's tensors back into weights."""

    @abstractmethod
    def check_piece(self, export: Checkpoint, tensors: Values, piece: Piece, source: Values) -> Verification:
        """Compares the values of the export's `tensors` for a piece with the `source`'s. `export` has their headers."""

    @abstractmethod
    def check_files(self, folder: Path) -> list[Problem]:
        """Returns the faults in the export's files, config and headers."""

    def tensors_of(self, piece: QuantizedPiece) -> Values:
        """What goes into the piece's shard, by name. By default, that is laid out as Quark would store it."""
        return piece.tensors()

    def config(self, executor: Executor) -> dict[str, Any]:
        """The export's config.json."""
        config = without_paths(self.plan.source.config)
        config["quantization_config"] = self.quantization_config(executor)
        if self.plan.unties_head:
            for part in (config, config.get("text_config", {})):
                part["tie_word_embeddings"] = False
        # The pass checks the tensors against the config as an engine will read it.
        return dict(json.loads(json.dumps(config)))

    def write(self, batches: list[list[Sample]], folder: Path, held_out: Sequence[Sample] = ()) -> None:
        progress = self.context.progress
        progress.current_stage = "Quantizing"
        one_pass = OnePass(self, batches, folder)
        with progress.stage("Quantizing", len(one_pass.shards)) as step:
            checksums = one_pass.run(list(held_out), step)
            if not self.context.workers.is_first:
                return
            _write_json(folder / CONFIG, one_pass.config)
            _write_index(folder, [shard.name for shard in one_pass.shards.values()])
            copy_files(self.plan.source, self.plan.source.auxiliary_files, folder)
            remove_hidden_files(folder)
            # Only a shard that has changed since it was read back is read again.
            for shard, checksum in checksums.items():
                require_on_disk(shard, checksum)
        one_pass.executor.report()
        self._layer_errors, self._predictions = one_pass.layer_errors, one_pass.predictions

    def verify(self, folder: Path) -> Verification:
        """The values of an export that this exporter has written were checked on their way to the disk."""
        found = Verification(tuple(self.check_files(folder)), self._layer_errors or {})
        if found.faults or self._layer_errors is not None:
            return found
        source, anatomy, export = self.plan.source, self.plan.anatomy, read_folder(folder)
        for block, names in names_by_block(export, anatomy).items():
            piece = as_one(pieces_of(source, anatomy, block))
            headers = replace(export, tensors={name: export.tensors[name] for name in names})
            found += self.check_piece(headers, read_tensors(export, names), piece, read_tensors(source, piece.names))
        return found

    def reload(self, folder: Path) -> Reloaded:
        export = read_folder(folder)
        return Reloaded.of(export, self.decoder(export), self.plan, self.context)


class SchemeExporter(ShardExporter):
    """For layers in our schemes. It makes the checks of `hyperquant verify`, and compares with the plan too."""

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


def _write_index(folder: Path, shards: list[str]) -> None:
    # Some of the shards may be an earlier process's work.
    tensors = {}
    for shard in shards:
        tensors.update(read_header(folder, shard))
    index = {
        "metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].file for name in sorted(tensors)},
    }
    _write_json(folder / INDEX, index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")
