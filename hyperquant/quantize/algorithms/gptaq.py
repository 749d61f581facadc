"""GPTQ that aims at the unquantized model's outputs, and so also corrects the error of earlier layers.

Quark's code does it.
"""

from typing import Any

from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import processors, specs


class Gptaq(Algorithm):
    def apply(self, block: Block) -> None:
        processors.feed_errors_forward(processors.Gptaq, self.quark_config(), block)

    def quark_config(self) -> Any:
        return specs.gptaq()


ALGORITHM = Gptaq
