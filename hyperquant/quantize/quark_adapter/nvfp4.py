"""NVFP4's two stages of scales, for the algorithms that choose them, and how Quark is told of that choice."""

from typing import Any

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.schemes.small_floats import LARGEST_FP4, LARGEST_FP8

_LEAST_FP8 = 2.0**-9


def second_scale(weights: list[torch.Tensor]) -> float:
    """One scale for these matrices, with room for error feedback to widen a group.

    It is a power of two, so that 16 bits hold every rounded weight exactly.
    """
    largest = torch.stack([weight.abs().max() for weight in weights]).max().float().clamp(min=1e-20)
    return float((2 * largest / (LARGEST_FP4 * LARGEST_FP8)).log2().ceil().exp2())


def spanning_scales(weight: torch.Tensor, scheme: Scheme, second: float) -> torch.Tensor:
    """For each row's groups, the product of the two scales that comes nearest to spanning it."""
    largest = weight.float().unflatten(1, (-1, scheme.group_size)).abs().amax(2)
    first: torch.Tensor = (largest / (LARGEST_FP4 * second)).clamp_(min=_LEAST_FP8).to(torch.float8_e4m3fn).float()
    return first * second


def keep_scales(linear: Any, scales: torch.Tensor, second: float) -> None:
    """`scales` are the products of the two stages, for each row's groups.

    Quark works both stages out from the largest weights that it has observed, so it is shown weights that give these.
    """
    of_groups, of_scales = linear.weight_quantizer
    group_size = linear.in_features // scales.shape[1]
    of_groups.observe((LARGEST_FP4 * scales).repeat_interleave(group_size, 1))
    of_scales.observe(scales.new_full((1, 1), LARGEST_FP4 * LARGEST_FP8 * second))
