"""Rounds matrices so that tr(G·E·H·Eᵀ) is small, where E is the error, H the input factor and G the output factor.

As in GPTQ, a column's error is made up for by the later columns. A row's error is likewise made up for by later rows.
One weight at a time would be slow, so a matrix is cut into tiles: a group of columns in a strip of rows. A tile waits
only for earlier groups in its strip and earlier strips in its group, so all tiles on a diagonal are rounded at once.
Each tile is rounded to several grids, and each of its rows keeps the grid on which it came out best.

Sizes have the same names throughout: `count` matrices, `groups` of `width` columns, and STRIPS of `height` rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from hyperquant.quantize.grids import Grid, Rounding
from hyperquant.quantize.moments import cholesky
from hyperquant.runtime.replay import Replayed

STRIPS = 16

Candidates = Callable[[torch.Tensor, Grid], Grid]
"""Given tiles of [tiles, width, height] and their widest grid, the grids to try: [tiles, candidates, height]."""


class Matrices(NamedTuple):
    """Matrices of one shape, with what is known of them. The first axis of each tensor counts them."""

    weights: torch.Tensor
    input_factor: torch.Tensor
    output_factor: torch.Tensor
    """[count, bands, rows in a band, rows in a band]. A band's rows divide by STRIPS, and may reach past the last."""
    grid: Grid
    """The grid that spans the weights: [count, rows, groups]."""


def solve(matrices: Matrices, candidates: Candidates, round_tiles: Replayed) -> tuple[torch.Tensor, Grid]:
    """Returns the rounded weights in FP32, and the grid that they lie on. `round_tiles` is from `tile_rounding`."""
    order = _Order(matrices)
    feedback = _Feedback(matrices, order)
    weights = order.as_tiles(matrices.weights.float(), order.columns)
    scales = order.as_tiles(matrices.grid.scale.float(), order.groups)
    zeros = order.as_tiles(matrices.grid.zero, order.groups)

    # Groups are rounded first to last, and strips last to first. So on a diagonal both numbers rise together.
    for offset in range(STRIPS - 1, -len(weights), -1):
        tiles = _diagonal(weights, offset)
        scale = _diagonal(scales, offset)
        zero = _diagonal(zeros, offset)
        groups = slice(max(0, -offset), max(0, -offset) + len(tiles))
        strips = slice(max(0, offset), max(0, offset) + len(tiles))

        from_columns = feedback.from_earlier_columns(groups, strips)
        wanted = (tiles + from_columns + feedback.from_earlier_rows(groups, strips)).flatten(0, 1)
        grids = candidates(wanted, Grid(scale.flatten(0, 1), zero.flatten(0, 1)))
        # Only the longest diagonals come often enough to be replayed.
        loop = round_tiles if len(tiles) == min(STRIPS, len(weights)) else round_tiles.function
        rounded, best_scale, best_zero = loop(
            tiles.flatten(0, 1), wanted, grids.scale, grids.zero, feedback.within(groups)
        )

        rounded = rounded.view_as(tiles)
        feedback.add_errors(offset, groups, tiles - rounded, from_columns)
        tiles.copy_(rounded)
        scale.copy_(best_scale.view_as(scale))
        zero.copy_(best_zero.view_as(zero))

    grid = Grid(order.from_tiles(scales, order.groups), order.from_tiles(zeros, order.groups))
    return order.from_tiles(weights, order.columns), grid


def _diagonal(tiles: torch.Tensor, offset: int) -> torch.Tensor:
    """A view of the tiles whose strip is their group plus `offset`."""
    return tiles.diagonal(offset, 0, 1).movedim(-1, 0)


def tile_rounding(to_grid: Rounding) -> Replayed:
    """Returns the solver's inner loop for a type of weights. It is worth keeping from one block to the next."""
    return Replayed(partial(_round_tiles, to_grid))


def _round_tiles(
    to_grid: Rounding,
    weights: torch.Tensor,
    wanted: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    within: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """GPTQ within each tile, on every candidate grid at once. Returns each row's best result, with its grid."""
    grids = Grid(scales, zeros)
    tiles, width, height = weights.shape
    tried = grids.scale.shape[1]
    step = grids.step.reshape(tiles, 1, -1)
    zero = grids.zero.reshape(tiles, 1, -1)
    importance = within.diagonal(0, 1, 2).square()[:, None]
    taken = within / within.diagonal(0, 1, 2)[..., None]

    # Each candidate has a copy of the rows. `moves` ends as what rounding itself did to each weight.
    moves = wanted.repeat(1, 1, tried)
    errors = weights.repeat(1, 1, tried)
    for column, (move, error) in enumerate(zip(moves.split(1, 1), errors.split(1, 1), strict=True)):
        target = torch.baddbmm(move, taken[:, column : column + 1, :column], errors[:, :column])
        rounded = to_grid(torch.addcdiv(zero, target, step)).sub_(zero).mul_(step)
        torch.sub(target, rounded, out=move)
        error.sub_(rounded)

    losses = (importance @ moves.square_()).view(tiles, tried, height)
    chosen = losses.min(1, keepdim=True).indices
    error = errors.view(tiles, width, tried, height).gather(2, chosen[:, None].expand(-1, width, -1, -1))[:, :, 0]
    best = Grid(grids.scale.gather(1, chosen), grids.zero.gather(1, chosen))
    # The subtraction is not exact, so its result is put on the grid once more.
    codes = to_grid(torch.addcdiv(best.zero, weights - error, best.step))
    return codes.sub_(best.zero).mul_(best.step), best.scale, best.zero


class _Order:
    """What matters most is rounded first, while there is most left to make up for it. Groups and bands stay whole."""

    def __init__(self, matrices: Matrices) -> None:
        count, self._row_count, columns = matrices.weights.shape
        _, self.bands, band_rows, _ = matrices.output_factor.shape
        group_count = matrices.grid.scale.shape[2]
        self.width = columns // group_count
        device = matrices.weights.device

        power = matrices.input_factor.diagonal(0, 1, 2).unflatten(1, (group_count, self.width))
        self.groups = power.log().mean(2).argsort(descending=True, stable=True)
        within_groups = power.argsort(descending=True, stable=True)
        within_groups += torch.arange(0, columns, self.width, device=device)[:, None]
        self.columns = within_groups.take_along_dim(self.groups[..., None], 1).flatten(1)

        # A row with larger weights has a coarser grid, and so more error.
        sizes = functional.pad(matrices.weights.float().square().sum(2), (0, self.bands * band_rows - self._row_count))
        costs = matrices.output_factor.diagonal(0, 2, 3) * sizes.view(count, self.bands, band_rows)
        self.within_bands = costs.argsort(stable=True)
        rows = self.within_bands + torch.arange(0, self.bands * band_rows, band_rows, device=device)[:, None]
        # A strip holds a share of every band.
        self._rows = rows.unflatten(2, (STRIPS, -1)).transpose(1, 2).flatten(1)

    def as_tiles(self, values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """From [count, rows, columns] to [groups, STRIPS, count, width, height]. Rows that are added hold zeros."""
        padded = functional.pad(values, (0, 0, 0, self._rows.shape[1] - self._row_count))
        ordered = _permuted(padded, self._rows, columns)
        tiles: torch.Tensor = ordered.unflatten(2, (self.groups.shape[1], -1)).unflatten(1, (STRIPS, -1))
        return tiles.permute(3, 1, 0, 4, 2).contiguous()

    def from_tiles(self, tiles: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Undoes `as_tiles`."""
        ordered = tiles.permute(2, 1, 4, 0, 3).flatten(3, 4).flatten(1, 2)
        return _permuted(ordered, self._rows.argsort()[:, : self._row_count], columns.argsort())


def _permuted(matrices: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Each matrix with these of its rows and columns, in this order."""
    by_row = matrices.gather(-2, rows[..., None].expand(*rows.shape, matrices.shape[-1]))
    return by_row.gather(-1, columns[..., None, :].expand(*rows.shape, columns.shape[-1]))


class _Feedback:
    """Holds the errors so far, and says how they shift the tiles that are still to be rounded."""

    def __init__(self, matrices: Matrices, order: _Order) -> None:
        count, groups = order.groups.shape
        columns = order.columns.shape[1]
        band_rows = order.within_bands.shape[2]
        share = band_rows // STRIPS
        self._bands = order.bands
        self._width = order.width

        # H = LᵀL for a lower triangular L, whose row j says how much of each earlier column's error column j takes.
        backwards = order.columns.flip(1)
        # Cholesky gives LLᵀ. On the reversed matrix, and reversed again, it gives the transpose of the L that we want.
        reversed_factor = _permuted(matrices.input_factor, backwards, backwards)
        lower = cholesky(reversed_factor).flip(1, 2).mT
        by_group = (count, groups, order.width, groups, order.width)
        self._within: torch.Tensor = lower.reshape(by_group).diagonal(0, 1, 3).movedim(-1, 0).contiguous()
        taken = lower / lower.diagonal(0, 1, 2)[..., None]
        self._of_columns: torch.Tensor = taken.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()

        # The same for rows, but a strip at a time: the rows of one strip are rounded together.
        lower = cholesky(_permuted(matrices.output_factor, order.within_bands, order.within_bands))
        of_rows = []
        for start in range(0, band_rows, share):
            strip = lower[..., start : start + share]
            own = strip[..., start : start + share, :]
            of_rows.append(torch.linalg.solve_triangular(own, strip, upper=False, left=False))
        self._of_rows = torch.stack(of_rows)

        self._errors: torch.Tensor = lower.new_zeros(STRIPS, count, columns, order.bands * share)
        self._left_over = lower.new_zeros(groups, count, order.bands, order.width, band_rows)
        """Each row's error, less what its own later columns will make up for. Later rows see to that."""

    def within(self, groups: slice) -> torch.Tensor:
        """The part of L inside each of these groups: [tiles, width, width]."""
        return self._within[groups].flatten(0, 1)

    def from_earlier_columns(self, groups: slice, strips: slice) -> torch.Tensor:
        done = slice((groups.stop - 1) * self._width)
        return self._of_columns[groups, ..., done] @ self._errors[strips, :, done]

    def from_earlier_rows(self, groups: slice, strips: slice) -> torch.Tensor:
        by_band: torch.Tensor = self._left_over[groups] @ self._of_rows[strips]
        return by_band.transpose(2, 3).flatten(3)

    def add_errors(self, offset: int, groups: slice, errors: torch.Tensor, from_columns: torch.Tensor) -> None:
        """Notes the errors of a diagonal's tiles, and the shift that earlier columns gave them."""
        by_tile = self._errors.unflatten(2, (-1, self._width)).movedim(2, 0)
        _diagonal(by_tile, offset).copy_(errors)

        within = self._within[groups]
        left_over = from_columns + (within / within.diagonal(0, 2, 3)[..., None]) @ errors
        by_tile = self._left_over.unflatten(4, (STRIPS, -1)).permute(0, 4, 1, 3, 2, 5)
        _diagonal(by_tile, offset).copy_(left_over.unflatten(3, (self._bands, -1)))
