"""Gives each channel the same size in a layer's input as in its weights, by a factor folded into the layer before.

Where a group shares one scale, the output's error goes with Σ(x/s)² times Σ(w·s)². That is least at s² = x/w, for root
mean squares x and w, so there is nothing to search. It is SmoothQuant with those in place of the maxima.
"""

from collections.abc import Iterable
from typing import Any

import torch

from hyperquant.model.layer import Layer
from hyperquant.model.scaling import ScalingGroup, fed_rows
from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.quark_adapter import algorithm_configs, transforms

DECLARATION = Declaration(
    paper="hyperquant's variant of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438",
    needs_text=True,
    needs_family=True,
    is_optional=True,
    suits_two_stages=True,
)

# Relative to the mean. A channel that the calibration text left all but silent may not always be so.
_LEAST_POWER = 1e-4


class Balance(Algorithm):
    def apply(self, block: Block) -> None:
        # A layer's rows are scaled for its readers' sake before its own columns are weighed.
        for group in reversed(block.scaling_groups):
            _balance_group(block, group)

    def quark_config(self) -> Any:
        return algorithm_configs.smoothquant(alpha=0.5)


def _balance_group(block: Block, group: ScalingGroup) -> None:
    readers = [block.skeleton.module(layer) for layer in group.readers]
    moment = block.moments.get(readers[0])
    if moment is None:
        return  # An expert that saw no token.
    input_power = moment
    if moment.dim() == 2:
        input_power = moment.diagonal()

    if isinstance(group.feeder, Layer):
        factors = _move_from_layer(block, group.feeder, group.readers[0], input_power)
    else:
        norm = block.module.get_submodule(block.skeleton.norm_in_block(group.readers[0]))
        factors = balancing_factors(input_power, weight_power(readers)).to(norm.weight.dtype)
        transforms.move_factors_from_norm(norm, block.norm_offset, readers, factors)

    # Later algorithms need the moments of what the readers will now see.
    distinct = {id(block.moments[reader]): block.moments[reader] for reader in readers if reader in block.moments}
    for moment in distinct.values():
        if moment.dim() == 2:
            moment.div_(torch.outer(factors.float(), factors.float()))
        else:
            moment.div_(factors.float().square())


def _move_from_layer(block: Block, feeder: Layer, reader: Layer, input_power: torch.Tensor) -> torch.Tensor:
    """Divides the feeder's rows and multiplies the reader's columns. Returns the columns' factors."""
    fed = fed_rows(feeder, reader, block.config)
    linear = block.skeleton.module(reader)
    inputs = input_power.view(fed.heads, fed.copies, -1).mean(1)
    weights = weight_power([linear]).view(fed.heads, fed.copies, -1).mean(1)
    factors = balancing_factors(inputs, weights)
    return transforms.move_factors_from_layer(block.skeleton.module(feeder), fed, linear, factors)


def weight_power(readers: Iterable[Any]) -> torch.Tensor:
    """Each column's sum of squares, over all of these linear layers."""
    return torch.stack([reader.weight.float().square().sum(0) for reader in readers]).sum(0)


def balancing_factors(input_power: torch.Tensor, weight_power: torch.Tensor) -> torch.Tensor:
    """What to multiply each column by, given its sum of squares in the input and in the weights."""
    factors: torch.Tensor = (_with_floor(input_power) / _with_floor(weight_power)) ** 0.25
    return factors / factors.log().mean().exp()


def _with_floor(power: torch.Tensor) -> torch.Tensor:
    return power.clamp(min=_LEAST_POWER * power.mean() + torch.finfo(power.dtype).tiny)


ALGORITHM = Balance
