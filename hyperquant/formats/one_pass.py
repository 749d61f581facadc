"""The one pass over the weights.

While a piece of the source is on the device, it is checked, calibrated, rounded and packed. What was packed is decoded
again and compared with it, both models are run for their fidelity, and the shard is written behind the next piece.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, first_line
from hyperquant.core.memory import return_freed_memory
from hyperquant.formats.exporter import Predictions, Step
from hyperquant.formats.findings import FaultyExport
from hyperquant.formats.shard_writer import ShardWriter, headers_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.pieces import Piece, as_one, piece_limit, pieces_of
from hyperquant.quantize.executor import Executor
from hyperquant.runtime.devices import from_bytes, to_bytes
from hyperquant.runtime.reader import Values, part_for, read_in_turn
from hyperquant.runtime.reload import Decoder, Prediction, Reloaded
from hyperquant.runtime.source_check import check_source_values, warn_of_zeros
from hyperquant.text.tokens import Sample

if TYPE_CHECKING:
    from hyperquant.formats.shards import ShardExporter


class OnePass:
    """Writes the shards of an export into `folder`. If a stopped job left some there, this one goes on after them.

    Where workers share the job, all of them calibrate and round, and the first one does the rest.
    """

    def __init__(self, exporter: "ShardExporter", batches: list[list[Sample]], folder: Path) -> None:
        self._exporter = exporter
        self._plan = plan = exporter.plan
        self._context = context = exporter.context
        self.executor = Executor(plan, batches, context, exporter.round_weights)
        self.config = exporter.config(self.executor)
        self._folder = folder
        self._inputs = digest([plan.weights_key, list(chain.from_iterable(batches))])
        self._earlier_shards: dict[Path, str] = {}
        self._writer = ShardWriter(piece_limit(plan.source))
        self._needs_whole_blocks = bool(batches or plan.algorithms)

        blocks = (*range(len(plan.anatomy.blocks)), None)
        self._pieces = {block: pieces_of(plan.source, plan.anatomy, block, plan.selection.stored) for block in blocks}
        pieces = list(chain.from_iterable(self._pieces.values()))
        self.shards = {
            piece: folder / f"model-{number:05}-of-{len(pieces):05}.safetensors"
            for number, piece in enumerate(pieces, start=1)
        }
        self.layer_errors: dict[str, float] = {}
        self.predictions: Predictions | None = None
        """It stays None unless the held-out text could be run on the way."""
        self._all_zero: list[str] = []
        self._versions: dict[str, int] = {}
        """For each of the source's tensors, how often torch had changed it in place when it was read."""
        self._first_block = self._resume()
        if context.workers.is_first:
            folder.mkdir(exist_ok=True)

    def run(self, held_out: list[Sample], step: Step) -> dict[Path, str]:
        """Does the pass, and returns the checksums of the shards that it wrote. `step` is called for each shard."""
        for piece in self.shards:
            if piece.block is not None and piece.block < self._first_block:
                step()
        # The held-out text has missed the finished blocks, so a resumed job measures its fidelity after the pass.
        if self._first_block:
            held_out = []
        blocks = range(self._first_block, len(self._plan.anatomy.blocks))
        with self._writer:
            if self._needs_whole_blocks or held_out:
                self._block_by_block(blocks, held_out, step)
            else:
                # Most of what a source can be refused for lies outside its blocks, so those pieces come first.
                self._piece_by_piece([piece for block in (None, *blocks) for piece in self._pieces[block]], step)
        self.executor.finish()
        warn_of_zeros(list(dict.fromkeys(self._all_zero)), self._context.progress)
        return self._writer.checksums

    def _piece_by_piece(self, pieces: list[Piece], step: Step) -> None:
        sources = self._read(pieces)
        for piece in pieces:
            self._quantize([piece], next(sources), step)
            if piece.block is not None and piece is self._pieces[piece.block][-1]:
                self._save_if_due(piece.block)
            return_freed_memory()

    def _block_by_block(self, blocks: range, held_out: list[Sample], step: Step) -> None:
        # What the model has no use for is not held meanwhile. A draft head is as large as a block.
        skeleton = self.executor.skeleton
        held = [piece for piece in self._pieces[None] if any(skeleton.value(name) is not None for name in piece.names)]
        self._piece_by_piece([piece for piece in self._pieces[None] if piece not in held], step)

        sources = self._read([as_one(held), *(as_one(self._pieces[block]) for block in blocks)])
        outside = next(sources)
        exported_outside = self.executor.start(outside, self._first_block)
        if held_out and self._context.workers.is_first:
            with self._sparing_the_export():
                self._start_predictions(held_out, outside, exported_outside)
        for block in blocks:
            source = next(sources)
            if self.predictions:
                with self._sparing_the_export():
                    self.predictions.source.advance(block, source)
            exported = self._quantize(self._pieces[block], source, step)
            del source  # The export's block needs its memory.
            if self.predictions:
                with self._sparing_the_export():
                    self.predictions.export.advance(block, exported)
            del exported
            self._save_if_due(block)
            return_freed_memory()

        # The head is calibrated on what the last block gives.
        exported = self._quantize(held, outside, step)
        if self.predictions and self._plan.anatomy.head in self._plan.selection.schemes:
            with self._sparing_the_export():
                self.predictions.export.model.load(None, skeleton.device, exported)

    def _quantize(self, pieces: list[Piece], source: Values, step: Step) -> Values:
        """Quantizes pieces of one block together, checks and writes each, and returns the export's tensors."""
        is_whole = len(pieces) > 1
        quantized = self.executor.quantize(as_one(pieces) if is_whole else pieces[0], source)
        for name, value in source.items():
            if value._version != self._versions.pop(name):
                raise FaultyExport(Problem(name, "Running the model has changed this tensor.", "Please report this."))
        exported: Values = {}
        for piece in pieces if self._context.workers.is_first else ():
            tensors = self._exporter.tensors_of(quantized.part_for(piece, is_first=piece is pieces[0]))
            its_source = {name: source[name] for name in piece.names}
            if is_whole:
                its_source = part_for(piece, its_source)
            found = self._exporter.check_piece(self._as_export(tensors), tensors, piece, its_source)
            if found.faults:
                raise FaultyExport(*found.faults)
            self.layer_errors |= found.layer_errors
            if quantized.layers and piece.block is not None:
                # One view on the source's file, such as a norm, would keep all that was read with it in memory.
                tensors |= {name: it.clone() for name, it in tensors.items() if it is source.get(name) and it.is_cpu}
            self._writer.write(self.shards[piece], tensors)
            exported |= tensors
            step()
        return exported

    def _as_export(self, tensors: Values) -> Checkpoint:
        return Checkpoint("the export", self.config, headers_of(tensors), files=())

    def _read(self, pieces: list[Piece]) -> Iterator[Values]:
        manifest = self._context.manifest if self._context.workers.is_first else None
        return map(self._checked, read_in_turn(self._plan.source, pieces, self._context.devices.first, manifest))

    def _checked(self, source: Values) -> Values:
        self._versions |= {name: value._version for name, value in source.items()}
        if not self._context.source_is_checked:
            self._all_zero += check_source_values(self._plan, source)
        return source

    def _start_predictions(self, held_out: list[Sample], outside: Values, exported_outside: Values) -> None:
        plan, context = self._plan, self._context
        export = self._as_export({})
        source_model = Reloaded.of(plan.source, Decoder(), plan, context)
        export_model = Reloaded.of(export, self._exporter.decoder(export), plan, context)
        openers = context.openers(held_out)
        of_source = Prediction(source_model, held_out, context.key_for(held_out), openers)
        of_export = Prediction(export_model, held_out, openers=openers)
        of_source.model.load(None, context.devices.first, outside)
        of_export.model.load(None, context.devices.first, exported_outside)
        self.predictions = Predictions(of_source, of_export)

    @contextmanager
    def _sparing_the_export(self) -> Iterator[None]:
        """A failure to predict must not cost the export, so the fidelity is then measured once that is published."""
        try:
            yield
        except Exception as error:
            self.predictions = None
            self._context.progress.say(f"Fidelity will be measured after the pass, since: {first_line(error)}.")

    def _resume(self) -> int:
        """Takes up what a stopped job has saved, and returns the first block that is still to do."""
        context = self._context
        state = context.workers.from_first(self._recall)
        if not state or not self.executor.calibration.restore(state["calibration"]):
            if context.workers.is_first:
                context.store.forget(context.store.stage_of(self._folder))
                shutil.rmtree(self._folder, ignore_errors=True)
            return 0
        self._earlier_shards = {self._folder / shard: checksum for shard, checksum in state["shards"].items()}
        self.layer_errors, self._all_zero = state["layer_errors"], state["all_zero"]
        blocks = len(self._plan.anatomy.blocks)
        context.progress.say(f"Going on from an earlier run, which finished {state['finished']} of {blocks} blocks.")
        return int(state["finished"])

    def _save_if_due(self, block: int) -> None:
        calibration, workers = self.executor.calibration, self._context.workers
        if not workers.from_first(lambda: self._context.store.is_due(calibration.state_bytes)):
            return
        found = {"layer_errors": dict(self.layer_errors), "all_zero": list(self._all_zero)}
        state = {"finished": block + 1, "calibration": calibration.state(), **found}
        if workers.is_first:
            self._writer.then(partial(self._save, state))

    def _save(self, state: dict[str, Any], shards: dict[Path, str]) -> None:
        """The state is void once one of the shards has changed, or one of the source's files that were read."""
        store, shards = self._context.store, self._earlier_shards | shards
        by_name = {path.name: checksum for path, checksum in shards.items()}
        files = {"shards": by_name, "source": self._context.manifest.so_far()}
        store.save(store.stage_of(self._folder), self._inputs, to_bytes(state | files), shards)

    def _recall(self) -> dict[str, Any] | None:
        context = self._context
        notes = context.store.recall(context.store.stage_of(self._folder), self._inputs)
        state = from_bytes(notes, context.devices.first) if notes else None
        return state if state and context.manifest.agrees_with(state["source"]) else None
