"""Rounds each column so as to correct the error so far, that of earlier layers too, and lets the rest absorb its own.

Quark's code does it.
"""

from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, processors

DECLARATION = Declaration(
    paper="Qronos: Correcting the Past by Shaping the Future (Zhang et al., 2025), arXiv:2505.11695",
    needs_text=True,
    needs_hessians=True,
    needs_source_activations=True,
    rounds_with_quark=True,
    unsuited_weights=("fp6_e2m3", "fp6_e3m2"),
)


class Qronos(Algorithm):
    def apply(self, block: Block) -> None:
        processors.feed_errors_forward(processors.Qronos, self.quark_config(), block)

    def quark_config(self) -> Any:
        return algorithm_configs.qronos()


ALGORITHM = Qronos
