"""Where a Quark checkpoint keeps the scales of activations."""

import torch

from hyperquant.formats.scheme_decoder import SchemeDecoder
from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import Values


class QuarkDecoder(SchemeDecoder):
    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        return values.get(f"{layer.name}.input_scale", values.get(f"{layer.name}.input_scale_2"))

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        return values.get(f"{layer.name}.output_scale")
