"""Divides each input channel by a factor and multiplies its weights by it, so that both have less extreme outliers.

The factor is max|x|^alpha / max|w|^(1 - alpha). Quark's code finds and applies it.
"""

from typing import Any

from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import processors, specs

# The paper's value. Quark's default of 1 moves all of the difficulty into the weights.
_ALPHA = 0.5


class SmoothQuant(Algorithm):
    def apply(self, block: Block) -> None:
        processors.smooth(processors.SmoothQuant, self.quark_config(), block)

    def quark_config(self) -> Any:
        strength = self.plan.recipe.smoothing_strength
        return specs.smoothquant(_ALPHA if strength is None else strength)


ALGORITHM = SmoothQuant
