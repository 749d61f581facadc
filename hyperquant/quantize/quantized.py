"""What the executor returns, and a format writes."""

from dataclasses import dataclass

import torch

from hyperquant.model.layer import Layer
from hyperquant.model.pieces import Piece
from hyperquant.runtime.reader import Values


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer's codes and scales."""

    layer: Layer
    scheme: str
    tensors: Values
    """By the end of their names: "weight" holds the codes, "weight_scale" their scales, and so on."""


@dataclass(frozen=True)
class QuantizedPiece:
    """All that the export holds for a piece of the source."""

    layers: list[QuantizedLayer]
    attention_scales: Values
    unquantized: Values

    def part_for(self, piece: Piece, is_first: bool) -> "QuantizedPiece":
        """What belongs to one of the pieces that were quantized as one. The first has the scales of attention."""
        layers = set(piece.layers)
        names = {*piece.names, *(layer.weight_name for layer in layers)}
        names |= {layer.bias_name for layer in layers if layer.stacked_bias}
        return QuantizedPiece(
            [each for each in self.layers if each.layer in layers],
            self.attention_scales if is_first else {},
            {name: value for name, value in self.unquantized.items() if name in names},
        )

    def tensors(self) -> Values:
        """Every tensor, by its full name."""
        tensors = self.unquantized | self.attention_scales
        for quantized in self.layers:
            for suffix, value in quantized.tensors.items():
                tensors[f"{quantized.layer.name}.{suffix}"] = value.float() if value.dtype == torch.float64 else value
        return tensors
