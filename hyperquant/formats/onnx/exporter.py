"""Has Quark trace a model into an ONNX graph, and runs that graph with ONNX Runtime."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch

from hyperquant.core.errors import Problem, first_line
from hyperquant.core.files import writing
from hyperquant.formats.exporter import Exporter, Step
from hyperquant.formats.findings import Verification
from hyperquant.formats.kept_files import copy_files
from hyperquant.model.files import CONFIG
from hyperquant.quantize.quark_adapter.tracing import INPUT, write_onnx
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole
from hyperquant.text.tokens import Sample

_FILE = "model.onnx"
_STORED_AS = {"int8": onnx.TensorProto.INT8, "fp8": onnx.TensorProto.FLOAT8E4M3FN}
_TOKENS_TRIED = 32
# Of the logits, whose mean over the vocabulary is taken out. Unrelated ones score 1.4.
_MOST_ERROR = 0.9


class OnnxExporter(Exporter):
    _trial: Sample

    def write(self, batches: list[list[Sample]], folder: Path, held_out: Sequence[Sample] = ()) -> None:
        self.context.check_whole_source()
        source = self.plan.source
        self._trial = batches[0][0][:_TOKENS_TRIED]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with self.context.progress.stage("Quantizing"):
            trust = self.plan.request.trust_remote_code
            model = load_whole(source, choose_devices("cpu"), trust, attn_implementation="eager")
            with writing(folder / _FILE) as partial:
                write_onnx(self.plan, model.float(), batches, partial)
        copy_files(source, (CONFIG, *source.auxiliary_files), folder)

    def verify(self, folder: Path) -> Verification:
        return Verification(tuple(self._faults(folder)), {})

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(str(folder / _FILE), options, providers=["CPUExecutionProvider"])
        for done, sample in enumerate(samples, start=1):
            self.report_share(step, done, len(samples))
            logits = session.run(None, {INPUT: torch.tensor([sample]).numpy()})[0][0]
            yield torch.from_numpy(logits).to(self.context.devices.first)

    def _faults(self, folder: Path) -> Iterator[Problem]:
        try:
            ours = next(self.logits(folder, [self._trial], lambda: None))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            yield Problem(_FILE, f"ONNX Runtime cannot run it: {first_line(error)}.", "Use safetensors or gguf.")
            return
        theirs = next(self.source_logits([self._trial], lambda: None)).float()
        ours = ours - ours.mean(-1, keepdim=True)
        theirs = theirs - theirs.mean(-1, keepdim=True)
        if not (ours - theirs).norm() < _MOST_ERROR * theirs.norm():
            yield Problem(_FILE, "Its logits are unlike the source's.", "Use fp8, or exclude more layers.")
        constants = onnx.load(folder / _FILE).graph.initializer
        matrix_types = [tensor.data_type for tensor in constants if len(tensor.dims) == 2]
        for scheme, kind in _STORED_AS.items():
            wanted = list(self.plan.selection.schemes.values()).count(scheme)
            found = matrix_types.count(kind)
            if found != wanted:
                yield Problem(_FILE, f"It has {found} matrices in {scheme}, of {wanted}.", "Please report this.")


EXPORTER = OnnxExporter
