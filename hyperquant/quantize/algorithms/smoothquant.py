"""Divides each input channel by a factor and multiplies its weights by it, so that both have less extreme outliers.

The factor is max|x|^alpha / max|w|^(1 - alpha). Quark's code finds and applies it.
"""

from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, processors

DECLARATION = Declaration(
    paper="SmoothQuant: Accurate and Efficient Post-Training Quantization (Xiao et al., 2022), arXiv:2211.10438",
    needs_text=True,
    needs_family=True,
    suits_two_stages=True,
)

# The paper's value. Quark's default of 1 moves all of the difficulty into the weights.
_ALPHA = 0.5


class SmoothQuant(Algorithm):
    def apply(self, block: Block) -> None:
        processors.smooth(processors.SmoothQuant, self.quark_config(), block)

    def quark_config(self) -> Any:
        return algorithm_configs.smoothquant(_ALPHA)


ALGORITHM = SmoothQuant
