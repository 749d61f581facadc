"""Scales up the weights that meet large activations, so that they are rounded more finely; then clips each group.

Both the factors and the clipping points are searched, by the error of the layer's output. Quark's code does it.
"""

from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, processors

DECLARATION = Declaration(
    paper="AWQ: Activation-aware Weight Quantization (Lin et al., 2023), arXiv:2306.00978",
    needs_text=True,
    needs_family=True,
    rounds_with_quark=True,
)


class Awq(Algorithm):
    def apply(self, block: Block) -> None:
        if self.plan.feeds_errors_forward:
            # Error feedback follows, and it cannot make up for what has already been clipped and rounded away.
            processors.smooth(processors.AwqScalesAlone, self.quark_config(), block)
        else:
            processors.smooth(processors.Awq, self.quark_config(), block)

    def quark_config(self) -> Any:
        return algorithm_configs.awq()


ALGORITHM = Awq
