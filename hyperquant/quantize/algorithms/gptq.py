"""GPTQ with activation ordering and static groups.

Quark's own processor runs the block once for each of its layers and calls a kernel for each column. Here one
pass gives every Hessian, layers that read the same input are one matrix, and experts are solved side by side.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.grids import Rounding, choose_grid, rounding_to

DAMPING = 0.05
_COLUMNS_AT_ONCE = 64
_WEIGHTS_AT_ONCE = 1 << 23


def apply_gptq(schemes: Mapping[Any, Scheme], hessians: Mapping[Any, torch.Tensor], clip: bool) -> None:
    """Both are keyed by Quark's linear layers. One that saw no token is left to be rounded to nearest."""
    readers, alike = defaultdict(list), defaultdict(list)
    for linear in (linear for linear in schemes if linear in hessians):
        readers[id(hessians[linear]), schemes[linear]].append(linear)
    for (_, scheme), linears in readers.items():
        alike[scheme, sum(linear.out_features for linear in linears), linears[0].in_features].append(linears)
    for (scheme, rows, columns), matrices in alike.items():
        step = max(1, _WEIGHTS_AT_ONCE // (columns * max(rows, columns)))
        for start in range(0, len(matrices), step):
            _round(matrices[start : start + step], scheme, hessians, clip)


def _round(matrices: list[list[Any]], scheme: Scheme, hessians: Mapping[Any, torch.Tensor], clip: bool) -> None:
    orders, spreads, parts = [], [], []
    for linears in matrices:
        order, spread, importance = _factor(hessians[linears[0]])
        grids = [choose_grid(linear, scheme, importance if clip else None) for linear in linears]
        scale, zero = (torch.cat(part).T for part in zip(*grids, strict=True))
        groups = order // (len(order) // len(scale))
        parts.append((torch.cat([linear.weight for linear in linears]).T[order].float(), scale[groups], zero[groups]))
        orders.append(order)
        spreads.append(spread)
    columns, scales, zeros = (torch.stack(part) for part in zip(*parts, strict=True))
    del parts
    _feed_errors_forward(columns, torch.stack(spreads), scales, zeros, rounding_to(scheme.weights))
    for linears, order, solved in zip(matrices, orders, columns, strict=True):
        pieces = solved[order.argsort()].T.split([linear.out_features for linear in linears])
        for linear, rows in zip(linears, pieces, strict=True):
            linear.weight.data = rows.to(linear.weight.dtype).contiguous()


def _factor(hessian: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The columns' order, most used first; how each one's error spreads to the later ones; and what is left of it."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    damped = hessian[backwards][:, backwards]
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + torch.finfo(damped.dtype).tiny)
    # The inverse's upper Cholesky factor is the inverse of this one, so one factorization is enough.
    upper = torch.linalg.cholesky_ex(damped).L.flip(0, 1)
    identity = torch.eye(len(order), device=hessian.device)
    spread = torch.linalg.solve_triangular(upper / upper.diagonal(), identity, upper=True, unitriangular=True)
    return order, spread, upper.diagonal().square()[order.argsort()]


def _feed_errors_forward(
    columns: torch.Tensor, spread: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, to_grid: Rounding
) -> None:
    """Rounds [matrix, column, row] in place, column by column, and has the rest make up for each one's error."""
    count = columns.shape[1]
    taken, steps, offsets = spread.mT.contiguous(), scales.split(1, dim=1), zeros.split(1, dim=1)
    for start in range(0, count, _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, count)
        errors = torch.empty_like(columns[:, start:end])
        for done, index in enumerate(range(start, end)):
            column, step, offset = columns[:, index : index + 1], steps[index], offsets[index]
            wanted = torch.baddbmm(column, taken[:, index : index + 1, start:index], errors[:, :done], alpha=-1)
            torch.mul(to_grid(torch.addcdiv(offset, wanted, step)).sub_(offset), step, out=column)
            torch.sub(wanted, column, out=errors[:, done : done + 1])
        columns[:, end:].baddbmm_(taken[:, end:, start:end], errors, alpha=-1)
