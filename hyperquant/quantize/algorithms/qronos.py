"""Rounds each column so as to correct the error so far, that of earlier layers too, and lets the rest absorb its own.

Quark's code does it.
"""

from typing import Any

from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import processors, specs


class Qronos(Algorithm):
    def apply(self, block: Block) -> None:
        processors.feed_errors_forward(processors.Qronos, self.quark_config(), block)

    def quark_config(self) -> Any:
        return specs.qronos()


ALGORITHM = Qronos
