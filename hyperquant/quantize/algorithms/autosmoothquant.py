"""SmoothQuant with its alpha searched for each group of layers, by the error of their output. Quark's code does it."""

from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, processors

DECLARATION = Declaration(
    paper="Quark's extension of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438",
    needs_text=True,
    needs_family=True,
    rounds_with_quark=True,
)


class AutoSmoothQuant(Algorithm):
    def apply(self, block: Block) -> None:
        processors.smooth(processors.AutoSmoothQuant, self.quark_config(), block)

    def quark_config(self) -> Any:
        return algorithm_configs.autosmoothquant()


ALGORITHM = AutoSmoothQuant
