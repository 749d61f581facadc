"""Balancing chosen for the rounding of 4-bit activations, by what that rounding does to the model's predictions.

Rounding adds noise in proportion to a group's power, and the noise costs in proportion to the power of the gradient at
that input. So the loss is the sum, over tokens and groups, of Σ(x/s)² times Σ(g·s)². `balance` has the weights stand in
for the gradient, and has all tokens count alike.
"""

import math
from typing import Any

from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.balance import move_factors, weight_power
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.fisher import pass_both_ways
from hyperquant.quantize.quark_adapter import algorithm_configs

DECLARATION = Declaration(
    paper="hyperquant's variant of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438",
    needs_text=True,
    needs_gradients=True,
    needs_family=True,
    is_optional=True,
    suits_two_stages=True,
    can_be_shared=True,
)

_GROUP = 32
_ROUNDS = 6
_SHARE_OF_THE_GRADIENTS = 0.6


class GradientBalance(Algorithm):
    def apply(self, block: Block) -> None:
        products: dict[Any, Any] = {}
        powers: dict[Any, Any] = {}
        calls = block.stream.calls(block.index)
        for matrix, inputs, gradients in pass_both_ways(block.linears, block.module, calls, block.output_gradients):
            at_input = sum(gradient @ linear.weight for linear, gradient in zip(matrix, gradients, strict=True))
            x = inputs.flatten(0, -2).float().square_()
            g = at_input.flatten(0, -2).float().square_()
            width = math.gcd(x.shape[1], _GROUP)
            product = x.unflatten(1, (-1, width)).permute(1, 2, 0) @ g.unflatten(1, (-1, width)).transpose(0, 1)
            power = (g.sum(1) / x.sum(1).clamp(min=1e-30)).sqrt() @ x
            for linear in matrix:
                products[linear] = products.get(linear, 0) + product
                powers[linear] = powers.get(linear, 0) + power

        for group in reversed(block.scaling_groups):
            readers = [block.skeleton.module(layer) for layer in group.readers]
            if readers[0] not in products:
                continue
            product = products[readers[0]]
            product = product / product.mean().clamp(min=1e-30) + 1e-6
            x0 = powers[readers[0]] + 1e-30
            w0 = weight_power(readers) + 1e-30
            x0, w0 = x0 / x0.mean(), w0 / w0.mean()
            squares = (x0.clamp(min=1e-4) / w0.clamp(min=1e-4)).sqrt().view(len(product), -1, 1)
            for _ in range(_ROUNDS):
                inputs = product @ squares
                slopes = product.mT @ (1 / squares)
                squares = (inputs / slopes).sqrt()
            inputs, slopes = inputs.flatten(), slopes.flatten()
            a = _SHARE_OF_THE_GRADIENTS
            move_factors(block, group, inputs**a * x0 ** (1 - a), slopes**a * w0 ** (1 - a))

    def quark_config(self) -> Any:
        return algorithm_configs.smoothquant(alpha=0.5)


ALGORITHM = GradientBalance
