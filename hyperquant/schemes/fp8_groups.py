"""Rounds to FP8 with a scale for each group or block, as fp8_block and mxfp8 do.

Quark 0.13 can neither observe blocks nor export MXFP8. Each scale here is the least that holds its group's largest
value, which is how the engines scale activations.
"""

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.schemes.small_floats import LARGEST_FP8, in_groups, ungrouped

# Keeps the scale of a group of zeros fit to divide by.
_LEAST_EXTREME = 1e-10


def weight_scales(scheme: Scheme, weight: torch.Tensor) -> torch.Tensor:
    """Returns in FP32 the scale of each row's groups. The rows of one block have the same scales."""
    extremes = in_groups(weight, scheme.group_size).abs().amax(-1)
    if scheme.per == "block":
        of_blocks = in_groups(extremes.T, scheme.group_size).amax(-1).T
        extremes = of_blocks.repeat_interleave(scheme.rows_per_scale, 0)[: len(weight)]
    return _scales_for(scheme, extremes)


def encode(scheme: Scheme, weight: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes and the scales to store, given scales in the form of `weight_scales`."""
    codes = _codes(in_groups(weight, scheme.group_size), scales).flatten(1)[:, : weight.shape[1]]
    stored_scales = scales[:: scheme.rows_per_scale].contiguous()
    if scheme.scale == "e8m0":
        stored_scales = stored_scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return codes, stored_scales


def round_activations(scheme: Scheme, values: torch.Tensor) -> torch.Tensor:
    """Returns activations of any shape as an engine rounds them, with a scale for each group of a token's channels."""
    groups = in_groups(values, scheme.group_size)
    scales = _scales_for(scheme, groups.abs().amax(-1))
    return ungrouped(values, _codes(groups, scales).float() * scales[..., None])


def _scales_for(scheme: Scheme, extremes: torch.Tensor) -> torch.Tensor:
    extremes = extremes.float().clamp(min=_LEAST_EXTREME)
    # A GPU divides by a plain number through its reciprocal, which gives other last bits than a CPU's division.
    scales = extremes / extremes.new_full((1,), LARGEST_FP8)
    if scheme.scale == "e8m0":
        # The next power of two, with no logarithm, whose last bit differs between devices too.
        fraction, _ = scales.frexp()
        return torch.where(fraction == 0.5, scales, scales / fraction)
    return scales


def _codes(groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (groups / scales[..., None]).clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
