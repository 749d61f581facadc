"""bitsandbytes' NF4, as transformers saves and loads it."""

from pathlib import Path
from typing import Any

import torch
from bitsandbytes import functional
from transformers import BitsAndBytesConfig

from hyperquant.core.errors import Problem
from hyperquant.formats.kept_files import check_config, check_files
from hyperquant.formats.quark.exporter import Safetensors
from hyperquant.formats.quark.structure import REQUANTIZE
from hyperquant.formats.quark.verify import Contents, Verification
from hyperquant.model.anatomy import Layer
from hyperquant.model.folder import survey
from hyperquant.quantize.algorithms.rotation import Values
from hyperquant.quantize.executor import Executor
from hyperquant.runtime.reader import TORCH_DTYPES, read_tensors
from hyperquant.runtime.reload import Reloaded

_STATE = "quant_state.bitsandbytes__nf4"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", _STATE)
# NF4 moves normally distributed weights by 0.09, and a block with one outlier by more.
_MOST_ERROR = 0.3


def _decoded(layer: Layer, values: Values) -> torch.Tensor:
    packed = values[f"{layer.name}.weight"]
    state = functional.QuantState.from_dict({p: values[f"{layer.name}.weight.{p}"] for p in _PARTS}, packed.device)
    weight: torch.Tensor = functional.dequantize_4bit(packed, state)
    return weight


class _Executor(Executor):
    def round(self, block: int | None) -> Values:
        tensors = {}
        for layer in filter(self.plan.selection.schemes.__contains__, self.plan.anatomy.layers_in(block)):
            weight = self.skeleton.module(layer).weight.data
            packed, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
            tensors[f"{layer.name}.weight"] = packed
            tensors |= {f"{layer.name}.weight.{part}": value.clone() for part, value in state.as_dict(True).items()}
        return tensors

    def quantization_config(self) -> dict[str, Any]:
        left = (layer for layer in self.plan.anatomy.layers if layer not in self.plan.selection.schemes)
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=TORCH_DTYPES[self.plan.source.dtype],
            llm_int8_skip_modules=[self.skeleton.path(layer) for layer in left if not layer.expert],
        )
        return config.to_dict()


class _Reloaded(Reloaded):
    def decode(self, layer: Layer, values: Values, device: torch.device) -> None:
        if f"{layer.name}.weight.{_STATE}" in values:
            values[f"{layer.name}.weight"] = _decoded(layer, values)


class Nf4(Safetensors):
    executor, reloader = _Executor, _Reloaded

    def verify(self, folder: Path) -> Verification:
        source, anatomy = self.plan.source, self.plan.anatomy
        export, faults = survey(folder)
        layers = {layer.tensor: layer for layer in self.plan.selection.schemes}
        wanted = [*source.tensors, *(f"{name}.{part}" for name in layers for part in _PARTS)]
        faults += [
            Problem(name, "This tensor is missing.", REQUANTIZE) for name in wanted if name not in export.tensors
        ]
        if faults:
            return Verification(tuple(faults), {})
        contents, errors = Contents(export, source, is_ours=True), {}
        faults += [*check_files(contents), *check_config(contents)]
        for names in (*anatomy.blocks, anatomy.outside):
            parts = [f"{name}.{part}" for name in names if name in layers for part in _PARTS]
            before, after = read_tensors(source, names), read_tensors(export, [*names, *parts])
            for name, old in before.items():
                if layer := layers.get(name):
                    moved = _decoded(layer, after).float() - old
                    errors[layer.name] = float(moved.norm() / (old.float().norm() or 1))
                if not (errors[layer.name] < _MOST_ERROR if layer else torch.equal(old, after[name])):
                    faults.append(Problem(name, "It is further from the source than rounding explains.", REQUANTIZE))
        return Verification(tuple(faults), errors)
