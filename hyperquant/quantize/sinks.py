"""Keeps rounded experts from spoiling attention sinks, which are the very large states that first tokens get.

`grid_phases` keeps a sink's massive activations exact. `sink_margins` saves the weak sinks, those of the few first
tokens that only just become one. Both learn from lone tokens, which are samples that end after their first token.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.fisher import pass_both_ways
from hyperquant.quantize.gradients import LONE_TOKEN_SCALE
from hyperquant.schemes.fp8_groups import round_activations
from hyperquant.schemes.small_floats import round_to_mx

_GROUP = 32
_PHASES = [2 ** (step / 8) for step in range(8)]
_FOUR_BIT_TYPES = ("fp4", "int4", "uint4")
# Shares of an expert's output. More would save the rarest weak sinks too, and cost every first token some accuracy.
_MARGIN = 0.08
_MARGIN_WITH_4_BIT_INPUTS = 0.2
# A chat template's first token and BOS are strong sinks. Only a model that may start with any word has weak ones.
_LEAST_TOKENS = 3
# A token at the very edge of losing its sink has a huge gradient, which would drown the others.
_MOST_WEAKNESS = 4
# A closer fit to the tokens that were seen throws other first tokens off.
_RESTRAINT = 2


def grid_phases(block: Block, readers: list[Any], factors: torch.Tensor) -> torch.Tensor:
    """Returns a further factor for each input channel of these layers, which balancing will divide by `factors`.

    A sink has nearly the same massive activations for every first token, so rounding gives them all the same error: up
    to a fifth in MXFP4. The scales are powers of two, so a factor from 1 to 2 for a group can put them on the grid.
    """
    experts = [reader for reader in readers if reader in block.experts]
    scheme = block.linears[experts[0]] if experts and block.guards_sinks else None
    if not (scheme and scheme.weights == "fp4" and scheme.scale == "e8m0" and not scheme.static):
        return torch.ones_like(factors)
    phases = factors.new_tensor(_PHASES)
    tried = phases[:, None, None] * factors
    losses = factors.new_zeros(len(phases), len(factors))
    for expert in filter(block.lone_inputs.__contains__, experts):
        inputs = block.lone_inputs[expert]
        errors = _rounded_inputs(inputs / tried, scheme) * tried - inputs
        losses += errors.square().sum(1) * expert.weight.float().square().sum(0)
    [losses] = block.add_up({(experts[0],): losses}).values()
    best = losses.unflatten(1, (-1, _GROUP)).sum(2).argmin(0)
    return phases[best].repeat_interleave(_GROUP)


def _rounded_inputs(inputs: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Rounds the inputs of MXFP4 experts. If the scheme leaves them alone, a kernel may still take them in MXFP8."""
    if scheme.activations:
        return round_to_mx(inputs, scheme.activations, _GROUP)
    return round_activations(catalog.schemes()["mxfp8"], inputs)


class Margin(NamedTuple):
    """How a layer's output should move for first tokens. Each tensor has a row for each token."""

    inputs: torch.Tensor
    """Each is scaled so that its output has a norm of 1."""
    moves: torch.Tensor
    """What to add to those outputs."""
    weakness: torch.Tensor
    """How much the token's sink depends on this output, and so how much its move counts."""

    def change_of_weights(self, input_factor: torch.Tensor) -> torch.Tensor:
        """Fits the moves by least squares, held back by what the change does to the tokens in `input_factor`."""
        weighted = self.inputs * self.weakness
        moment = weighted.T @ self.inputs
        restraint = _RESTRAINT * moment.trace() / self.weakness.sum()
        change: torch.Tensor = torch.linalg.solve(moment + restraint * input_factor, weighted.T @ self.moves)
        return change.T


def block_for_margins(plan: Plan) -> int | None:
    """The first block with 4-bit experts. The blocks after it saturate a strong sink, so only weak ones change much."""
    four_bit = {name for name, scheme in catalog.schemes().items() if scheme.weights in _FOUR_BIT_TYPES}
    experts = [layer for layer, name in plan.selection.schemes.items() if layer.role == "experts" and name in four_bit]
    return min((layer.block for layer in experts if layer.block is not None), default=None)


def sink_margins(block: Block) -> dict[Any, Margin]:
    """Returns a margin for the last layer of each of the block's 4-bit experts.

    Rounding shrinks a weak sink far more often than it enlarges one, so first tokens are moved the way in which their
    sinks grow. A layer that hardly steers the sink's size is hardly changed.
    """
    downs = {block.skeleton.module(layer) for layer in block.layers if layer.projection == "down"} & block.experts
    schemes = {down: it for down, it in block.linears.items() if down in downs and it.weights in _FOUR_BIT_TYPES}
    by_token: dict[Any, list[torch.Tensor]] = defaultdict(list)
    lone_tokens = block.calls_with_gradients(of_lone_tokens=True)
    for (down,), inputs, (gradient,) in pass_both_ways(schemes, block.module, lone_tokens):
        inputs, gradient = inputs.flatten(0, -2).float(), gradient.flatten(0, -2).float() / LONE_TOKEN_SCALE
        outputs = functional.linear(inputs, down.weight.float())
        sizes = outputs.norm(dim=1, keepdim=True)
        outputs /= sizes
        # This is how the sink's log size answers a relative change of the output. The part along the output itself is
        # left out, since it would only enlarge a sink that has already formed.
        steering = sizes * (gradient - outputs * (gradient * outputs).sum(1, keepdim=True))
        weakness = steering.norm(dim=1, keepdim=True)
        rows = torch.cat([inputs / sizes, steering / weakness.clamp(min=1), weakness.clamp(max=_MOST_WEAKNESS)], dim=1)
        # A token for which the expert gives nothing has been divided by zero.
        by_token[down].append(rows[rows.isfinite().all(1) & (weakness[:, 0] > 0)])

    margins = {}
    for down, rows in block.gather_rows(by_token).items():
        inputs, steering, weakness = rows.split([down.in_features, down.out_features, 1], dim=1)
        share = _MARGIN_WITH_4_BIT_INPUTS if schemes[down].activations in _FOUR_BIT_TYPES else _MARGIN
        if len(rows) >= _LEAST_TOKENS:
            margins[down] = Margin(inputs, share * steering, weakness)
    return margins
