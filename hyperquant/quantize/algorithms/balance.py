"""Gives each channel the same size in a layer's input as in its weights, by a factor folded into the layer before.

Where a group shares one scale, the output's error goes with Σ(x/s)² times Σ(w·s)². That is least at s² = x/w, for root
mean squares x and w, so there is nothing to search. It is SmoothQuant with those in place of the maxima.
"""

from collections.abc import Iterable
from typing import Any

import torch

from hyperquant.model.layer import Layer
from hyperquant.model.scaling import ScalingGroup, fed_rows, fixed_readers
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.moments import cholesky, diagonal_of, divide_inputs
from hyperquant.quantize.pooled import EXPERT_DAMPING
from hyperquant.quantize.quark_adapter import specs, transforms
from hyperquant.quantize.sinks import grid_phases

# Relative to the mean. A channel that the calibration text left all but silent may not always be so.
_LEAST_POWER = 1e-4


class Balance(Algorithm):
    def prepare(self, block: Block) -> None:
        """Balances the inputs of the experts. The router's columns take the factors too, so it chooses as before."""
        pooled = block.pooled
        if pooled is None or fixed_readers(pooled.group, block.layers, self.plan.selection.kept):
            return
        rounded = [block.skeleton.module(layer) for layer in pooled.group.readers if layer in block.layers]
        power = diagonal_of(pooled.moment)
        if self.plan.pools_experts and not any(block.linears[linear].activations for linear in rounded):
            power = _unexplained_power(pooled.moment)
        factors = move_factors(block, pooled.group, power, weight_power(rounded))
        divide_inputs(pooled.moment, factors)

    def apply(self, block: Block) -> None:
        # A layer's rows are scaled for its readers' sake before its own columns are weighed.
        for group in reversed(block.scaling_groups):
            _balance_group(block, group)

    def quark_config(self) -> Any:
        return specs.smoothquant(alpha=0.5)


def _unexplained_power(moment: torch.Tensor) -> torch.Tensor:
    """The part of each channel's power that the other channels do not predict.

    Error feedback makes up for the rest. So if only weights are rounded, a large but predictable channel needs no finer
    grid, and would only coarsen its neighbours'.
    """
    damped = moment.clone()
    damped.diagonal().copy_(_with_floor(moment.diagonal()))
    identity = torch.eye(len(moment), device=moment.device)
    inverse_factor: torch.Tensor = torch.linalg.solve_triangular(cholesky(damped), identity, upper=False)
    return inverse_factor.square_().sum(0).reciprocal_()


def _balance_group(block: Block, group: ScalingGroup) -> None:
    readers = [block.skeleton.module(layer) for layer in group.readers]
    moment = block.moments.get(readers[0])
    if moment is None:
        return  # An expert that saw no token.
    factors = move_factors(block, group, diagonal_of(moment), weight_power(readers))

    # Later algorithms need the moments of what the readers will now see.
    distinct = {id(block.moments[reader]): block.moments[reader] for reader in readers if reader in block.moments}
    for moment in distinct.values():
        divide_inputs(moment, factors)


def move_factors(block: Block, group: ScalingGroup, inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Balances each channel's power in the readers' `inputs` against that in their `weights`.

    The feeder is divided by the factors, and the readers' columns are multiplied by them. Returns those of the columns.
    """
    readers = [block.skeleton.module(layer) for layer in group.readers]
    if isinstance(group.feeder, Layer):
        if readers[0] in block.experts:
            inputs = inputs + EXPERT_DAMPING * inputs.mean()
        fed = fed_rows(group.feeder, group.readers[0], block.config)
        by_head = (fed.heads, fed.copies, -1)
        factors = balancing_factors(inputs.view(by_head).mean(1), weights.view(by_head).mean(1)).flatten()
        factors *= grid_phases(block, readers, factors)
        return transforms.move_factors_from_layer(block.skeleton.module(group.feeder), fed, readers[0], factors)
    norm = block.module.get_submodule(block.skeleton.norm_in_block(group.readers[0]))
    factors = balancing_factors(inputs, weights)
    factors = (factors * grid_phases(block, readers, factors)).to(norm.weight.dtype)
    transforms.move_factors_from_norm(norm, block.norm_offset, readers, factors)
    return factors


def weight_power(readers: Iterable[Any]) -> torch.Tensor:
    """Each column's sum of squares, over all of these linear layers."""
    return torch.stack([reader.weight.float().square().sum(0) for reader in readers]).sum(0)


def balancing_factors(input_power: torch.Tensor, weight_power: torch.Tensor) -> torch.Tensor:
    """What to multiply each column by, given its sum of squares in the input and in the weights."""
    factors: torch.Tensor = (_with_floor(input_power) / _with_floor(weight_power)) ** 0.25
    return factors / factors.log().mean().exp()


def _with_floor(power: torch.Tensor) -> torch.Tensor:
    """Where all is zero, as in a layer of zeros, no channel counts for more than another."""
    return torch.where(power.any(), power.clamp(min=_LEAST_POWER * power.mean() + torch.finfo(power.dtype).tiny), 1)


ALGORITHM = Balance
