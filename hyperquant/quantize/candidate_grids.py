"""The grids that two-sided error feedback tries for a group of weights, as they stand when their turn comes."""

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.grids import Grid, centred_zero
from hyperquant.schemes.small_floats import FLOATS, LARGEST_FP4, LARGEST_FP8

_SHARES_OF_THE_RANGE = (1.02, 0.995, 0.97, 0.945, 0.92, 0.895, 0.87, 0.84)
# Steps of an E4M3 scale from the one that puts a group's largest weight at 6. Four or five steps up, it lands on 4.
_STEPS_OF_AN_FP8_SCALE = (-2, -1, 0, 1, 2, 4, 5, 6)
_LARGEST_E4M3_CODE = 126
# FP16 still holds it.
_LEAST_SCALE = 2.0**-23


def candidate_grids(scheme: Scheme, dtype: torch.dtype, tiles: torch.Tensor, widest: Grid) -> Grid:
    """Grids of [tiles, candidates, rows] for weights of [tiles, group, rows], with scales that can be stored.

    `dtype` is the model's. `widest` spans the weights as they first stood. nvfp4's second scale must be 1.
    """
    if scheme.per != "group" or scheme.scale == "e5m3":
        return widest
    if scheme.weights == "uint4":
        return _around_the_middle(tiles, dtype)

    largest = tiles.abs().amax(1, keepdim=True)
    if scheme.weights == "int4":
        scale = _stored(largest / 7.5 * tiles.new_tensor(_SHARES_OF_THE_RANGE)[:, None], dtype)
    elif scheme.scale == "e8m0":
        scale = _powers_of_two(largest, scheme)
    else:
        scale = fp8_scales(largest / LARGEST_FP4)
    return Grid(scale, torch.zeros_like(scale))


def _around_the_middle(tiles: torch.Tensor, dtype: torch.dtype) -> Grid:
    high = tiles.amax(1, keepdim=True).clamp_(min=0)
    low = tiles.amin(1, keepdim=True).clamp_(max=0)
    scale = _stored((high - low) / 15 * tiles.new_tensor(_SHARES_OF_THE_RANGE)[:, None], dtype)
    return Grid(scale, centred_zero((high + low) / 2, scale))


def _powers_of_two(largest: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The least that clips nothing, and the next one down."""
    spanning = (largest / FLOATS[scheme.weights].largest).clamp_(min=2 * _LEAST_SCALE).log2_().ceil_().exp2_()
    return torch.cat([spanning, spanning / 2], 1)


def fp8_scales(spanning: torch.Tensor) -> torch.Tensor:
    """The E4M3 scales worth trying, as [:, candidates, :], given those of [:, 1, :] that would span each group."""
    nearest = spanning.clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.int8).int()
    codes = (nearest + nearest.new_tensor(_STEPS_OF_AN_FP8_SCALE)[:, None]).clamp_(1, _LARGEST_E4M3_CODE)
    return codes.to(torch.int8).view(torch.float8_e4m3fn).float()


def _stored(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scale.clamp_(min=_LEAST_SCALE).to(dtype).float()
