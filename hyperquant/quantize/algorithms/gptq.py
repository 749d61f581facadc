"""Rounds a layer column by column, and has the columns that are left make up for each one's error.

This is GPTQ with activation ordering and static groups. Quark's own processor runs the block once for each of its
layers and calls a kernel for each column. Here one pass gives every Hessian, layers that read the same input are one
matrix, and matrices of one shape, such as experts, are solved side by side.
"""

from collections import defaultdict
from typing import Any

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.planning.algorithms import Declaration
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.grids import Rounding, keep_grid, observed_grids, rounding_to
from hyperquant.quantize.moments import cholesky
from hyperquant.quantize.quark_adapter import algorithm_configs
from hyperquant.quantize.shares import matrices_at_once

DECLARATION = Declaration(
    paper="GPTQ: Accurate Post-Training Quantization (Frantar et al., 2022), arXiv:2210.17323",
    needs_text=True,
    needs_hessians=True,
    suits_nvfp4=True,
    can_be_shared=True,
)

DAMPING = 0.05
_COLUMNS_AT_ONCE = 64

Matrix = list[Any]
"""Linear layers that read one input and have one scheme. Their rows are stacked."""


class Gptq(Algorithm):
    def apply(self, block: Block) -> None:
        for (scheme, rows, columns), matrices in _matrices_by_shape(block).items():
            at_once = matrices_at_once(rows, columns, self.device)
            for start in range(0, len(matrices), at_once):
                _round_side_by_side(block, matrices[start : start + at_once], scheme)

    def quark_config(self) -> Any:
        return algorithm_configs.gptq(DAMPING)


def _matrices_by_shape(block: Block) -> dict[tuple[Scheme, int, int], list[Matrix]]:
    """A layer that saw no token is left out, to be rounded to nearest."""
    by_input = defaultdict(list)
    for linear, scheme in block.linears.items():
        if linear in block.moments and block.is_mine(linear):
            by_input[id(block.moments[linear]), scheme].append(linear)
    by_shape = defaultdict(list)
    for (_, scheme), matrix in by_input.items():
        rows = sum(linear.out_features for linear in matrix)
        by_shape[scheme, rows, matrix[0].in_features].append(matrix)
    return by_shape


def _round_side_by_side(block: Block, matrices: list[Matrix], scheme: Scheme) -> None:
    # Each list gets a tensor for each matrix, with its columns first and in the order of rounding.
    orders, spreads, weights, steps, zeros = [], [], [], [], []
    for matrix in matrices:
        order, spread, importance = _factor(block.moments[matrix[0]])
        step, zero = _grid_of(block, matrix, scheme, importance)
        group_of_column = order // (len(order) // step.shape[1])
        orders.append(order)
        spreads.append(spread)
        weights.append(torch.cat([linear.weight for linear in matrix]).T[order].float())
        steps.append(step.T[group_of_column])
        zeros.append(zero.T[group_of_column])

    columns = _stacked(weights)
    _feed_errors_forward(columns, _stacked(spreads), _stacked(steps), _stacked(zeros), rounding_to(scheme.weights))

    for matrix, order, solved in zip(matrices, orders, columns, strict=True):
        pieces = solved[order.argsort()].T.split([linear.out_features for linear in matrix])
        for linear, rows in zip(matrix, pieces, strict=True):
            linear.weight.data = rows.to(linear.weight.dtype).contiguous()


def _factor(hessian: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The columns' order, most used first; how each one's error spreads to the later ones; and what is left of it."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    damped = hessian[backwards][:, backwards]
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + torch.finfo(damped.dtype).tiny)
    # The inverse's upper Cholesky factor is the inverse of this one, so one factorization is enough.
    upper = cholesky(damped).flip(0, 1)
    identity = torch.eye(len(order), device=hessian.device)
    spread = torch.linalg.solve_triangular(upper / upper.diagonal(), identity, upper=True, unitriangular=True)
    return order, spread, upper.diagonal().square()[order.argsort()]


def _grid_of(
    block: Block, matrix: Matrix, scheme: Scheme, importance: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The step and the zero point of each row's groups."""
    steps = []
    zeros = []
    for linear, widest in zip(matrix, observed_grids(matrix, scheme), strict=True):
        grid = widest
        if block.search_grid:
            grid = block.search_grid(linear.weight, scheme, widest, importance)
        keep_grid(linear, scheme, grid)
        steps.append(grid.step)
        zeros.append(grid.zero)
    return torch.cat(steps), torch.cat(zeros)


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Empties the list, since these are the largest tensors in a job."""
    stack = torch.stack(tensors)
    tensors.clear()
    return stack


def _feed_errors_forward(
    columns: torch.Tensor, spread: torch.Tensor, steps: torch.Tensor, zeros: torch.Tensor, to_grid: Rounding
) -> None:
    """Rounds [matrix, column, row] in place. The errors of a batch of columns reach the later ones in one product."""
    count = columns.shape[1]
    taken = spread.mT.contiguous()
    step_of = steps.split(1, dim=1)
    zero_of = zeros.split(1, dim=1)
    for start in range(0, count, _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, count)
        errors = torch.empty_like(columns[:, start:end])
        for done, index in enumerate(range(start, end)):
            column = columns[:, index : index + 1]
            wanted = torch.baddbmm(column, taken[:, index : index + 1, start:index], errors[:, :done], alpha=-1)
            codes = to_grid(torch.addcdiv(zero_of[index], wanted, step_of[index]))
            torch.mul(codes.sub_(zero_of[index]), step_of[index], out=column)
            torch.sub(wanted, column, out=errors[:, done : done + 1])
        columns[:, end:].baddbmm_(taken[:, end:, start:end], errors, alpha=-1)


ALGORITHM = Gptq
