"""Writes, verifies and reloads a compressed-tensors checkpoint."""

from typing import Any

from hyperquant.config import catalog
from hyperquant.formats.compressed_tensors.config import quantization_config
from hyperquant.formats.compressed_tensors.contents import Contents
from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.compressed_tensors.packing import repack
from hyperquant.formats.scheme_exporter import SchemeExporter
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quantized import QuantizedPiece
from hyperquant.runtime.reader import Values


class CompressedExporter(SchemeExporter):
    contents_type = Contents

    def tensors_of(self, piece: QuantizedPiece) -> Values:
        tensors = dict(piece.unquantized)
        for quantized in piece.layers:
            layer = quantized.layer
            stored = repack(catalog.schemes()[quantized.scheme], quantized.tensors, layer.rows, layer.columns)
            tensors |= {f"{layer.name}.{suffix}": value for suffix, value in stored.items()}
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
