"""GPTQ that aims at the unquantized model's outputs, and so also corrects the error of earlier layers.

Quark's code does it.
"""

from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, processors

DECLARATION = Declaration(
    paper="GPTAQ (Li et al., 2025), arXiv:2504.02692",
    needs_text=True,
    needs_hessians=True,
    needs_source_activations=True,
    rounds_with_quark=True,
    unsuited_weights=("fp6_e2m3", "fp6_e3m2"),
)


class Gptaq(Algorithm):
    def apply(self, block: Block) -> None:
        processors.feed_errors_forward(processors.Gptaq, self.quark_config(), block)

    def quark_config(self) -> Any:
        return algorithm_configs.gptaq()


ALGORITHM = Gptaq
