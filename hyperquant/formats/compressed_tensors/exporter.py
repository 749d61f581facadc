"""Writes, verifies and reloads a compressed-tensors checkpoint."""

from typing import Any

from hyperquant.config import catalog
from hyperquant.core.errors import Problem
from hyperquant.formats.compressed_tensors.config import quantization_config
from hyperquant.formats.compressed_tensors.declaration import CompressedConfig
from hyperquant.formats.compressed_tensors.decoder import CompressedDecoder
from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.compressed_tensors.packing import repack
from hyperquant.formats.compressed_tensors.verify import Contents, own_faults
from hyperquant.formats.scheme_exporter import SchemeExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quantized import QuantizedPiece
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder


class CompressedExporter(SchemeExporter):
    contents_type = Contents

    def tensors_of(self, piece: QuantizedPiece) -> Values:
        tensors = dict(piece.unquantized)
        for quantized in piece.layers:
            layer = quantized.layer
            stored = repack(catalog.schemes()[quantized.scheme], quantized.tensors, layer.rows, layer.columns)
            for suffix, value in stored.items():
                tensors[f"{layer.name}.{suffix}"] = value
        for layer in self.plan.selection.kv_layers:
            scale = piece.attention_scales.get(f"{layer.name}.output_scale")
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
        return CompressedDecoder(CompressedConfig(export.config["quantization_config"]), self.plan)

    def own_faults(self, contents: Contents) -> list[Problem]:
        return own_faults(contents)
