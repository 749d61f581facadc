"""Tries narrower grids for each group, which clip its largest weights and round the others more finely.

Each group takes the grid with the least squared error, in which a column counts by its importance. GPTQ knows that
importance, so it is GPTQ that calls the search.
"""

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.grids import Grid, centred_zero, fp8_scales, rounding_to

_SHARES_OF_THE_RANGE = (0.97, 0.94, 0.91, 0.88, 0.84, 0.8, 0.75)


class Clip(Algorithm):
    def apply(self, block: Block) -> None:
        block.search_grid = search_grid


def search_grid(weight: torch.Tensor, scheme: Scheme, widest: Grid, importance: torch.Tensor) -> Grid:
    """The best grid for a layer's weights, given the one that spans them and each column's importance."""
    if scheme.per == "tensor":
        return widest
    groups = weight.float().view(*widest.scale.shape, -1)
    importance = importance.view(groups.shape[1:])
    candidates = [widest, *_other_grids(scheme, groups, widest)]
    to_grid = rounding_to(scheme.weights)
    errors = []
    for grid in candidates:
        step = grid.step[..., None]
        zero = grid.zero[..., None]
        moved = to_grid(torch.addcdiv(zero, groups, step)).sub_(zero).mul_(step).sub_(groups)
        errors.append(moved.square_().mul_(importance).sum(-1))
    chosen = torch.stack(errors, dim=-1).argmin(-1, keepdim=True)
    scales = torch.stack([grid.scale for grid in candidates], dim=-1)
    zeros = torch.stack([grid.zero for grid in candidates], dim=-1)
    return Grid(scales.gather(-1, chosen)[..., 0], zeros.gather(-1, chosen)[..., 0], widest.second)


def _other_grids(scheme: Scheme, groups: torch.Tensor, widest: Grid) -> list[Grid]:
    if scheme.scale == "e8m0":
        return [Grid(widest.scale * factor, widest.zero) for factor in (0.5, 2)]
    if scheme.two_stage:
        scales = fp8_scales(widest.scale[:, None] / widest.second)
        return [Grid(scale * widest.second, widest.zero) for scale in scales.unbind(1)]
    if scheme.weights not in ("int4", "uint4"):
        return []
    narrower = [Grid(widest.scale * share, widest.zero) for share in _SHARES_OF_THE_RANGE]
    if scheme.weights == "int4":
        return narrower
    middle = (groups.amax(-1).clamp(min=0) + groups.amin(-1).clamp(max=0)) / 2
    return [Grid(grid.scale, centred_zero(middle, grid.step)) for grid in narrower]


ALGORITHM = Clip
