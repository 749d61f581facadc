"""Scales up the weights that meet large activations, so that they are rounded more finely; then clips each group.

Both the factors and the clipping points are searched, by the error of the layer's output. Quark's code does it.
"""

from typing import Any

from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import processors, specs


class Awq(Algorithm):
    def apply(self, block: Block) -> None:
        if self.plan.feeds_errors_forward:
            # Error feedback follows, and it cannot make up for what has already been clipped and rounded away.
            processors.smooth(processors.AwqScalesAlone, self.quark_config(), block)
        else:
            processors.smooth(processors.Awq, self.quark_config(), block)

    def quark_config(self) -> Any:
        return specs.awq()


ALGORITHM = Awq
