"""Where a compressed-tensors checkpoint keeps the scales of activations."""

import torch

from hyperquant.formats.compressed_tensors.layout import cache_scale_names
from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import Values


class CompressedDecoder(SchemeDecoder):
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
