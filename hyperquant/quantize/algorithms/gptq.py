"""Rounds a layer column by column, and has the columns that are left make up for each one's error.

This is GPTQ with activation ordering and static groups. Quark's own processor runs the block once for each of its
layers and calls a kernel for each column. Here one pass gives every Hessian, layers that read the same input are one
matrix, and matrices of one shape, such as experts, are solved side by side.
"""

import math
from collections import defaultdict
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.fisher import Matrix
from hyperquant.quantize.grids import Rounding, keep_grid, observed_grids, rounding_to
from hyperquant.quantize.moments import cholesky, products_in_fewer_bits
from hyperquant.quantize.quark_adapter import specs
from hyperquant.quantize.shares import side_by_side
from hyperquant.runtime.replay import Replayed

DAMPING = 0.05
_COLUMNS_AT_ONCE = 64


class _Problem(NamedTuple):
    """Matrices of one shape, which the first axis of each tensor counts."""

    columns: torch.Tensor
    """[matrix, column, row]"""
    taken: torch.Tensor
    """[matrix, column, later column]"""
    steps: torch.Tensor
    """[matrix, group, row], as are the zeros."""
    zeros: torch.Tensor
    groups: torch.Tensor
    """[matrix, column]"""


class Gptq(Algorithm):
    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(plan, device)
        self._loop_for = cache(lambda kind: Replayed(partial(_round_columns, rounding_to(kind))))
        self._damping = plan.recipe.gptq_damping or DAMPING

    def apply(self, block: Block) -> None:
        for scheme, matrices in side_by_side(_my_matrices(block), block.linears, self.device):
            _round_side_by_side(block, matrices, scheme, self._damping, self._loop_for(scheme.weights))

    def quark_config(self) -> Any:
        return specs.gptq(self._damping)


def _my_matrices(block: Block) -> list[Matrix]:
    """Those that this worker rounds. A layer that saw no token is left out, to be rounded to nearest."""
    by_input = defaultdict(list)
    for linear, scheme in block.linears.items():
        if linear in block.moments and block.is_mine(linear):
            by_input[id(block.moments[linear]), scheme].append(linear)
    return list(map(tuple, by_input.values()))


def _round_side_by_side(
    block: Block, matrices: list[Matrix], scheme: Scheme, damping: float, round_columns: Replayed
) -> None:
    # Each list gets a tensor for each matrix. Columns come first in it, the most used one last.
    orders, shares, weights, steps, zeros = [], [], [], [], []
    for matrix in matrices:
        hessian = block.moments[matrix[0]]
        if matrix[0] in block.pools:
            # As many tokens as there are columns give a Hessian's diagonal a mean of 1.
            hessian = block.pools[matrix[0]].add_to(hessian, 1)
        order, taken, importance = _factor(hessian, damping)
        step, zero = _grid_of(block, matrix, scheme, importance)
        orders.append(order)
        shares.append(taken)
        weights.append(torch.cat([linear.weight for linear in matrix]).T.contiguous()[order])
        steps.append(step.T.contiguous())
        zeros.append(zero.T.contiguous())

    groups = torch.stack(orders) // (len(order) // step.shape[1])
    problem = _Problem(_stacked(weights).float(), _stacked(shares), _stacked(steps), _stacked(zeros), groups)
    rounded = problem.columns.clone()
    _feed_errors_forward(problem, rounded, slice(0, len(order)), round_columns)

    for matrix, order, solved in zip(matrices, orders, rounded, strict=True):
        in_order = solved.to(matrix[0].weight.dtype)[order.argsort()].T.contiguous()
        for linear, rows in zip(matrix, in_order.split([linear.out_features for linear in matrix]), strict=True):
            linear.weight.data = rows


def _factor(hessian: torch.Tensor, damping: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The columns' order; the share that each takes of the errors of those after it; and what is left of its own.

    The shares are read off the Hessian's Cholesky factor. GPTQ's paper has the same steps from that of the inverse.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True).flip(0)
    damped = hessian[order].gather(1, order.expand_as(hessian))
    damped.diagonal().add_(damping * damped.diagonal().mean() + torch.finfo(damped.dtype).tiny)
    # A symmetric matrix is its own transpose, which LAPACK takes without reordering it.
    upper = cholesky(damped.T).T
    diagonal = upper.diagonal().clone()
    return order, upper.div_(diagonal[:, None]), diagonal.square()[order.argsort()]


def _grid_of(
    block: Block, matrix: Matrix, scheme: Scheme, importance: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The step and the zero point of each row's groups."""
    steps = []
    zeros = []
    for linear, grid in zip(matrix, observed_grids(matrix, scheme), strict=True):
        if block.search_grid:
            grid = block.search_grid(linear.weight, scheme, grid, importance)
        keep_grid(linear, scheme, grid)
        steps.append(grid.step)
        zeros.append(grid.zero)
    return torch.cat(steps), torch.cat(zeros)


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Empties the list, since these are the largest tensors in a job."""
    stack = tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
    tensors.clear()
    return stack


def _feed_errors_forward(problem: _Problem, wanted: torch.Tensor, span: slice, round_columns: Replayed) -> None:
    """Rounds these columns of `wanted` in place, from the last to the first. Their errors replace the problem's own.

    The span is halved again and again, so that nearly all errors are passed on in a few large products.
    """
    columns, taken = problem.columns, problem.taken
    batches = math.ceil((span.stop - span.start) / _COLUMNS_AT_ONCE)
    if batches == 1:
        of_columns = torch.arange(len(columns), device=columns.device)[:, None], problem.groups[:, span]
        grid = problem.steps[of_columns], problem.zeros[of_columns]
        wanted[:, span], columns[:, span] = round_columns(
            columns[:, span], wanted[:, span], taken[:, span, span], *grid
        )
        return
    middle = span.start + batches // 2 * _COLUMNS_AT_ONCE
    first, then = slice(middle, span.stop), slice(span.start, middle)
    _feed_errors_forward(problem, wanted, first, round_columns)
    with products_in_fewer_bits():
        wanted[:, then] += taken[:, then, first] @ columns[:, first]
    _feed_errors_forward(problem, wanted, then, round_columns)


def _round_columns(to_grid: Rounding, *batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a batch of columns, each rounded once it has taken its share of the errors so far, and their errors."""
    rounded, errors = torch.empty_like(batch[0]), torch.empty_like(batch[0])
    by_column = zip(*(each.split(1, dim=1) for each in (*batch, rounded, errors)), strict=True)
    for index, (column, wanted, taken, step, zero, result, error) in reversed(list(enumerate(by_column))):
        target = torch.baddbmm(wanted, taken[..., index + 1 :], errors[:, index + 1 :])
        torch.mul(to_grid(torch.addcdiv(zero, target, step)).sub_(zero), step, out=result)
        torch.sub(column, result, out=error)
    return rounded, errors


ALGORITHM = Gptq
