"""What the executor yields, and a format writes."""

from dataclasses import dataclass

from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import Values


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer's codes and scales."""

    layer: Layer
    scheme: str
    tensors: Values
    """By the end of their names: "weight" holds the codes, "weight_scale" their scales, and so on."""


@dataclass(frozen=True)
class QuantizedBlock:
    """All of one block's tensors. Those outside the blocks come last, as one block more."""

    number: int
    layers: list[QuantizedLayer]
    attention_scales: Values
    unquantized: Values

    def tensors(self) -> Values:
        """Every tensor, by its full name."""
        tensors = self.unquantized | self.attention_scales
        for quantized in self.layers:
            for suffix, value in quantized.tensors.items():
                tensors[f"{quantized.layer.name}.{suffix}"] = value
        return tensors
