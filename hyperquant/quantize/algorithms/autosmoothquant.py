"""SmoothQuant with its alpha searched for each group of layers, by the error of their output. Quark's code does it."""

from typing import Any

from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import processors, specs


class AutoSmoothQuant(Algorithm):
    def apply(self, block: Block) -> None:
        processors.smooth(processors.AutoSmoothQuant, self.quark_config(), block)

    def quark_config(self) -> Any:
        return specs.autosmoothquant()


ALGORITHM = AutoSmoothQuant
