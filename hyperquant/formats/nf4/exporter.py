"""Rounds to NF4 with bitsandbytes, and verifies and reloads the result."""

from pathlib import Path
from typing import Any

import torch
from bitsandbytes import functional
from transformers import BitsAndBytesConfig

from hyperquant.core.errors import Problem
from hyperquant.formats.findings import REQUANTIZE, Verification
from hyperquant.formats.kept_files import check_config, check_files
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.model.pieces import Piece
from hyperquant.quantize.executor import Executor
from hyperquant.runtime.reader import TORCH_DTYPES, Values
from hyperquant.runtime.reload import Decoder
from hyperquant.runtime.skeleton import Skeleton

_STATE = "quant_state.bitsandbytes__nf4"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", _STATE)
# NF4 moves normally distributed weights by 0.09, and a block with one outlier by more.
_MOST_ERROR = 0.3


def _round(weight: torch.Tensor) -> Values:
    packed, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    return {"weight": packed} | {f"weight.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}


def _decode(layer: Layer, values: Values) -> torch.Tensor:
    packed = values[layer.weight_name]
    parts = {part: values[f"{layer.weight_name}.{part}"] for part in _PARTS}
    state = functional.QuantState.from_dict(parts, packed.device)
    # With AVX-512, bitsandbytes takes the wrong scale for a block that runs on into the next row.
    state.shape = torch.Size([1, layer.elements])
    weight: torch.Tensor = functional.dequantize_4bit(packed, state)
    return weight.view(layer.rows, layer.columns)


class _Nf4Decoder(Decoder):
    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        if f"{layer.weight_name}.{_STATE}" in values:
            values[layer.weight_name] = _decode(layer, values)


class Nf4Exporter(ShardExporter):
    round_weights = staticmethod(_round)

    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        quantized = self.plan.selection.schemes
        skipped = [layer for layer in self.plan.anatomy.layers if layer not in quantized and not layer.expert]
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=TORCH_DTYPES[self.plan.source.dtype],
            llm_int8_skip_modules=list(map(executor.skeleton.path, skipped)),
        )
        return config.to_dict()

    def decoder(self, export: Checkpoint) -> Decoder:
        return _Nf4Decoder()

    def check_files(self, folder: Path) -> list[Problem]:
        source = self.plan.source
        export, faults = survey(folder)
        parts = (f"{layer.tensor}.{part}" for layer in self.plan.selection.schemes for part in _PARTS)
        for name in (*source.tensors, *parts):
            if name not in export.tensors:
                faults.append(Problem(name, "This tensor is missing.", REQUANTIZE))
        return faults or [*check_files(export, source, is_ours=True), *check_config(export, source, True, False)]

    def check_piece(self, export: Checkpoint, tensors: Values, piece: Piece, source: Values) -> Verification:
        layers = {layer.tensor: layer for layer in piece.layers if layer in self.plan.selection.schemes}
        faults = []
        errors = {}
        for name, original in source.items():
            if name in layers:
                moved = _decode(layers[name], tensors).to(original.device, torch.float32) - original
                errors[layers[name].name] = error = float(moved.norm() / (original.float().norm() or 1))
                is_sound = error < _MOST_ERROR
            else:
                is_sound = torch.equal(original, tensors[name])
            if not is_sound:
                faults.append(Problem(name, "It is further from the source than rounding explains.", REQUANTIZE))
        return Verification(tuple(faults), errors)


EXPORTER = Nf4Exporter
