"""Writes, verifies and reloads a compressed-tensors checkpoint."""

from pathlib import Path
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.formats.checks.report import with_plan_faults
from hyperquant.formats.compressed_tensors.config import quantization_config
from hyperquant.formats.compressed_tensors.declaration import CompressedConfig
from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.compressed_tensors.packing import repack
from hyperquant.formats.compressed_tensors.verify import Contents, verify
from hyperquant.formats.findings import Verification
from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quantized import QuantizedBlock
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder


class CompressedExporter(ShardExporter):
    def tensors_of(self, block: QuantizedBlock) -> Values:
        tensors = dict(block.unquantized)
        for quantized in block.layers:
            layer = quantized.layer
            stored = repack(catalog.schemes()[quantized.scheme], quantized.tensors, layer.rows, layer.columns)
            for suffix, value in stored.items():
                tensors[f"{layer.name}.{suffix}"] = value
        for layer in self.plan.selection.kv_layers:
            scale = block.attention_scales.get(f"{layer.name}.output_scale")
            if scale is None:
                continue
            # The executor gives keys and values one scale, and some blocks have no projection for values.
            for name in cache_scale_names(layer):
                tensors[name] = scale.reshape(1).clone()
        return tensors

    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        algorithms = [config.name for config in self.algorithm_configs(executor)]
        return quantization_config(self.plan, algorithms, executor.skeleton)

    def decoder(self, export: Checkpoint) -> Decoder:
        return _CompressedDecoder(CompressedConfig(export.config["quantization_config"]))

    def verify(self, folder: Path) -> Verification:
        export, damage = survey(folder)
        contents = Contents(export, self.plan.source, is_ours=True)
        found = verify(contents, self.context.workers, self.context.devices.first)
        return with_plan_faults(found, damage, contents, self.plan)


class _CompressedDecoder(SchemeDecoder):
    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        if f"{layer.name}.input_global_scale" in values:
            return 1 / values[f"{layer.name}.input_global_scale"].squeeze()
        return _single(values, f"{layer.name}.input_scale")

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        of_keys, of_values = cache_scale_names(layer)
        if layer.projection == "k":
            return _single(values, of_keys)
        if layer.projection == "v":
            return _single(values, of_values)
        return None


def _single(values: Values, name: str) -> torch.Tensor | None:
    """Without its axis, a scale in FP32 leaves the activations in their own type."""
    if name not in values:
        return None
    return values[name].squeeze()
