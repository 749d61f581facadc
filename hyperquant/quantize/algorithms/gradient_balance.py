"""Balancing chosen for the rounding of 4-bit activations, by what that rounding does to the model's predictions.

Rounding adds noise in proportion to a group's power, and the noise costs in proportion to the power of the gradient at
that input. So the loss is the sum, over tokens and groups, of Σ(x/s)² times Σ(g·s)². `balance` has the weights stand in
for the gradient, and has all tokens count alike.
"""

import math
from collections import defaultdict
from typing import Any

import torch

from hyperquant.quantize.algorithms.balance import Balance, balancing_factors, move_factors, weight_power
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.fisher import Matrix, pass_both_ways

_WIDEST_GROUP = 32
_ROUNDS = 6
# The rest goes to the factors that suit the weights' own rounding.
_SHARE_FOR_ACTIVATIONS = 0.6
_TINY = 1e-30


class GradientBalance(Balance):
    def apply(self, block: Block) -> None:
        losses, input_powers = _observe(block)
        # A layer's rows are scaled for its readers' sake before its own columns are weighed.
        for group in reversed(block.scaling_groups):
            readers = [block.skeleton.module(layer) for layer in group.readers]
            if readers[0] not in losses:
                continue  # An expert that saw no token.
            inputs = input_powers[readers[0]]
            weights = weight_power(readers)
            # In an expert, gradients only weigh the tokens. What they say of single channels holds for no other text.
            if readers[0] not in block.experts:
                input_power, gradient_power = _alternating_minimization(
                    losses[readers[0]], balancing_factors(inputs, weights)
                )
                inputs, weights = _blend(input_power, inputs), _blend(gradient_power, weights)
            move_factors(block, group, inputs, weights)


def _observe(block: Block) -> tuple[dict[Any, torch.Tensor], dict[Any, torch.Tensor]]:
    """By layer: for each group of channels, the sum over tokens of x² times g² for all pairs; and each channel's x²."""
    losses: dict[Matrix, Any] = defaultdict(int)
    powers: dict[Matrix, Any] = defaultdict(int)
    for matrix, inputs, gradients in pass_both_ways(block.linears, block.module, block.calls_with_gradients()):
        at_the_input = torch.zeros_like(inputs)
        for linear, gradient in zip(matrix, gradients, strict=True):
            at_the_input += torch.nn.functional.linear(gradient, linear.weight.T)
        x_squared = inputs.flatten(0, -2).to(torch.float32, copy=True).square_()
        g_squared = at_the_input.flatten(0, -2).float().square_()
        by_group = (-1, math.gcd(inputs.shape[-1], block.linears[matrix[0]].group_size or 0, _WIDEST_GROUP))
        x_by_group = x_squared.unflatten(1, by_group).permute(1, 2, 0)
        losses[matrix] += x_by_group @ g_squared.unflatten(1, by_group).transpose(0, 1)
        # Tokens count as they do in the Fisher factors.
        powers[matrix] += (g_squared.sum(1) / (x_squared.sum(1) + _TINY) + _TINY).sqrt() @ x_squared
    return _by_layer(block.add_up(losses)), _by_layer(block.add_up(powers))


def _by_layer(sums: dict[Matrix, torch.Tensor]) -> dict[Any, torch.Tensor]:
    """Each over its own mean, since only the proportions matter."""
    by_layer = {}
    for matrix, total in sums.items():
        by_layer.update(dict.fromkeys(matrix, total / (total.mean() + _TINY) + 1e-6))
    return by_layer


def _alternating_minimization(loss: torch.Tensor, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What each channel's input and gradient add to the loss, with the group's other factors at their best."""
    squares = factors.square().view(len(loss), -1, 1)
    for _ in range(_ROUNDS):
        input_power = loss @ squares
        gradient_power = loss.mT @ squares.reciprocal()
        squares = (input_power / gradient_power).sqrt()
    return input_power.flatten(), gradient_power.flatten()


def _blend(for_activations: torch.Tensor, for_weights: torch.Tensor) -> torch.Tensor:
    blended: torch.Tensor = for_activations**_SHARE_FOR_ACTIVATIONS * for_weights ** (1 - _SHARE_FOR_ACTIVATIONS)
    return blended


ALGORITHM = GradientBalance
