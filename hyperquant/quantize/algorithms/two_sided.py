"""Error feedback along both rows and columns, weighted by what an error does to the model's predictions.

GPTQ keeps each layer's output near the source's, as if all outputs and tokens mattered alike. This keeps the model's
KL divergence low instead, which takes gradients. Each group's scale is searched for when its turn comes, so it needs
no `clip`.
"""

import math
from functools import cache, partial
from typing import Any

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Algorithm, Block
from hyperquant.quantize.fisher import Factors, Matrix, observe_factors
from hyperquant.quantize.grids import Grid, candidate_grids, keep_grid, observed_grids, rounding_to
from hyperquant.quantize.pooled import EXPERT_DAMPING, Pooled
from hyperquant.quantize.quark_adapter import specs
from hyperquant.quantize.shares import side_by_side
from hyperquant.quantize.sinks import Margin, block_for_margins, sink_margins
from hyperquant.quantize.two_sided_solver import Matrices, solve, tile_rounding
from hyperquant.runtime.replay import Replayed

# Shares of the diagonal's mean that are added to it. Gradients are noisier than inputs, and vary more with the text.
_INPUT_DAMPING = 0.01
_OUTPUT_DAMPING = 0.3
# Each entry of the diagonal also grows by this share of itself, and by more where there were few tokens.
_LEAST_SHRINKAGE = 0.05
_WIDTH_WITHOUT_GROUPS = 32


class TwoSided(Algorithm):
    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(plan, device)
        self._loop_for = cache(lambda kind: tile_rounding(rounding_to(kind)))
        self._block_for_margins = block_for_margins(plan)

    def apply(self, block: Block) -> None:
        factors = _my_factors(block)
        margins = sink_margins(block) if block.index == self._block_for_margins else {}
        # An expert has wider bands of rows than another layer of its shape, so the two cannot share a batch.
        for of_experts in (False, True):
            alike = [matrix for matrix in factors if (matrix[0] in block.experts) == of_experts]
            for scheme, matrices in side_by_side(alike, block.linears, self.device):
                batch = {matrix: factors.pop(matrix) for matrix in matrices}
                _round_side_by_side(batch, block, scheme, self._loop_for(scheme.weights), margins)

    def quark_config(self) -> Any:
        return specs.gptq(_INPUT_DAMPING)


def _my_factors(block: Block) -> dict[Matrix, Factors]:
    """Those of the matrices that this worker rounds, over every worker's samples."""
    kinds = {linear: (scheme, block.owners[linear]) for linear, scheme in block.linears.items()}
    seen = observe_factors(kinds, block.module, block.calls_with_gradients(), block.experts)
    inputs = block.add_up({matrix: factors.inputs for matrix, factors in seen.items()})
    outputs = block.add_up({matrix: factors.outputs for matrix, factors in seen.items()})
    tokens = block.add_up({matrix: factors.tokens for matrix, factors in seen.items()})
    mine = [matrix for matrix in inputs if block.is_mine(matrix[0])]
    return {matrix: Factors(inputs[matrix], outputs[matrix], tokens[matrix]) for matrix in mine}


def _round_side_by_side(
    factors: dict[Matrix, Factors], block: Block, scheme: Scheme, round_tiles: Replayed, margins: dict[Any, Margin]
) -> None:
    weights, input_factors, output_factors, scales, zeros, second_scales = [], [], [], [], [], []
    for matrix, seen in factors.items():
        widest = _widest_grid(matrix, scheme)
        weights.append(torch.cat([linear.weight for linear in matrix]).float() / widest.second)
        # An expert's statistics are trusted less, and its gradients least.
        more = EXPERT_DAMPING if matrix[0] in block.experts else 0
        input_factors.append(_damped(seen.inputs, _INPUT_DAMPING + more, seen.tokens, block.pools.get(matrix[0])))
        output_factors.append(_damped(seen.outputs, _OUTPUT_DAMPING + 2 * more, seen.tokens))
        if matrix[0] in margins:
            weights[-1] += margins[matrix[0]].change_of_weights(input_factors[-1]) / widest.second
        scales.append(widest.scale / widest.second)
        zeros.append(widest.zero)
        second_scales.append(widest.second)

    dtype = matrix[0].weight.dtype
    widest = Grid(torch.stack(scales), torch.stack(zeros))
    matrices = Matrices(torch.stack(weights), torch.stack(input_factors), torch.stack(output_factors), widest)
    rounded, best = solve(matrices, partial(candidate_grids, scheme, dtype), round_tiles)

    for number, (matrix, second) in enumerate(zip(factors, second_scales, strict=True)):
        start = 0
        for linear in matrix:
            rows = (number, slice(start, start + linear.out_features))
            start += linear.out_features
            linear.weight.data = (rounded[rows] * second).to(dtype)
            if scheme.per == "group":
                keep_grid(linear, scheme, Grid(best.scale[rows] * second, best.zero[rows], second))


def _damped(factor: torch.Tensor, damping: float, tokens: torch.Tensor, pooled: Pooled | None = None) -> torch.Tensor:
    """With few tokens for its size, most of what lies off the diagonal is chance.

    The factor then nears its own diagonal, with which rounding is the plain one, plus the `pooled` factor.
    """
    diagonal = factor.diagonal(0, -2, -1)
    mean = diagonal.mean()
    if not mean > 0:
        diagonal.fill_(1)
        return factor
    factor /= mean
    prior_weight = factor.shape[-1] / tokens
    diagonal.mul_(1 + _LEAST_SHRINKAGE + prior_weight).add_(damping)
    return pooled.add_to(factor, prior_weight) if pooled else factor


def _widest_grid(matrix: Matrix, scheme: Scheme) -> Grid:
    """The grid of each row's groups. A scheme without groups is solved in groups all the same."""
    columns = matrix[0].in_features
    groups = columns // (scheme.group_size or math.gcd(columns, _WIDTH_WITHOUT_GROUPS))
    grids = observed_grids(matrix, scheme)
    scale = torch.cat([grid.scale.float().expand(-1, groups) for grid in grids])
    zero = torch.cat([grid.zero.expand(-1, groups) for grid in grids])
    return Grid(scale, zero, grids[0].second)


ALGORITHM = TwoSided
