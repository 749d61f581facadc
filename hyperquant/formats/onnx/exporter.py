"""An ONNX graph with QuantizeLinear and DequantizeLinear nodes, run by ONNX Runtime."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from hyperquant.core.errors import Problem, first_line
from hyperquant.core.files import flush
from hyperquant.formats.base import Format, Step
from hyperquant.formats.quark.verify import Verification
from hyperquant.formats.shards import copy_files
from hyperquant.model.checkpoint import CONFIG
from hyperquant.quantize.quark_adapter.onnx import INPUT, write_onnx
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole
from hyperquant.text.tokens import Sample

_FILE = "model.onnx"
_STORED_AS = {"int8": onnx.TensorProto.INT8, "fp8": onnx.TensorProto.FLOAT8E4M3FN}
_TOKENS_TRIED = 32
# Of the logits, whose mean over the vocabulary is taken out. Unrelated ones score 1.4.
_MOST_ERROR = 0.9


class Onnx(Format):
    _trial: Sample

    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        source, self._trial = self.plan.source, batches[0][0][:_TOKENS_TRIED]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with self.bench.progress.stage("Quantizing"):
            trust = self.plan.request.trust_remote_code
            model = load_whole(source, choose_devices("cpu"), trust, attn_implementation="eager")
            write_onnx(self.plan, model.float(), batches, folder / _FILE)
            flush(folder / _FILE)
        copy_files(source, (CONFIG, *source.auxiliary_files), folder)

    def verify(self, folder: Path) -> Verification:
        return Verification(tuple(self._faults(folder)), {})

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        session = _session(folder / _FILE)
        for done, sample in enumerate(samples, start=1):
            self.report_share(step, done, len(samples))
            logits = session.run(None, {INPUT: torch.tensor([sample]).numpy()})[0][0]
            yield torch.from_numpy(logits).to(self.bench.devices.first)

    def _faults(self, folder: Path) -> Iterator[Problem]:
        try:
            ours = next(self.logits(folder, [self._trial], lambda: None))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            yield Problem(_FILE, f"ONNX Runtime cannot run it: {first_line(error)}.", "Use safetensors or gguf.")
            return
        theirs = next(self.source_logits([self._trial], lambda: None)).float()
        ours, theirs = (logits - logits.mean(-1, keepdim=True) for logits in (ours, theirs))
        if not (ours - theirs).norm() < _MOST_ERROR * theirs.norm():
            yield Problem(_FILE, "Its logits are unlike the source's.", "Use fp8, or exclude more layers.")
        matrices = [tensor for tensor in onnx.load(folder / _FILE).graph.initializer if len(tensor.dims) == 2]
        for scheme, kind in _STORED_AS.items():
            wanted = sum(name == scheme for name in self.plan.selection.schemes.values())
            if (found := sum(tensor.data_type == kind for tensor in matrices)) != wanted:
                yield Problem(_FILE, f"It has {found} matrices in {scheme}, of {wanted}.", "Please report this.")


def _session(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(os.fspath(file), options, providers=["CPUExecutionProvider"])
