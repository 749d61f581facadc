"""Two ways to keep rounded experts from spoiling attention sinks. Both learn from samples that are one lone token."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.fisher import Matrix, pass_both_ways
from hyperquant.schemes.fp8_groups import round_activations
from hyperquant.schemes.small_floats import round_to_mx

_GROUP = 32
_PHASES = [2 ** (step / 8) for step in range(8)]
_FOUR_BIT_TYPES = ("fp4", "int4", "uint4")
# Shares of an expert's output. More would save the rarest weak sinks too, and cost every first token some accuracy.
_MARGIN = 0.08
_MARGIN_WITH_4_BIT_INPUTS = 0.2
# A chat template's first token and BOS are sound sinks. Only a model that may start with any word has weak ones.
_LEAST_TOKENS = 3
_TINY = 1e-20


def grid_phases(block: Block, readers: list[Any], factors: torch.Tensor) -> torch.Tensor:
    """Returns a further factor for each input channel of these layers, which balancing will divide by `factors`.

    A sink has nearly the same massive activations for every first token, so rounding gives them all the same error: up
    to a fifth in MXFP4. The scales are powers of two, so a factor from 1 to 2 for a group can put them on the grid.
    """
    experts = [reader for reader in readers if reader in block.experts]
    scheme = block.linears[experts[0]] if experts else None
    if not (scheme and scheme.weights == "fp4" and scheme.scale == "e8m0" and not scheme.static):
        return torch.ones_like(factors)
    phases = factors.new_tensor(_PHASES)
    tried = phases[:, None, None] * factors
    losses = factors.new_zeros(len(phases), len(factors))
    for expert in filter(block.lone_inputs.__contains__, experts):
        inputs = block.lone_inputs[expert]
        errors = _as_the_engine_rounds(inputs / tried, scheme) * tried - inputs
        losses += errors.square().sum(1) * expert.weight.float().square().sum(0)
    [losses] = block.add_up({(experts[0],): losses}).values()
    best = losses.unflatten(1, (-1, _GROUP)).sum(2).argmin(0)
    return phases[best].repeat_interleave(_GROUP)


def _as_the_engine_rounds(inputs: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Rounds the inputs of MXFP4 experts. If the scheme leaves them alone, a kernel may still take them in MXFP8."""
    if scheme.activations:
        return round_to_mx(inputs, scheme.activations, _GROUP)
    return round_activations(catalog.schemes()["mxfp8"], inputs)


class Margin(NamedTuple):
    """How far a layer's output should move for the mean input of first tokens."""

    input: torch.Tensor
    move: torch.Tensor

    def change_of_weights(self, input_factor: torch.Tensor) -> torch.Tensor:
        """Of all changes that make the move, returns the one that the tokens in `input_factor` notice least."""
        direction = torch.linalg.solve(input_factor, self.input)
        return torch.outer(self.move, direction / (direction @ self.input + _TINY))


def sink_margins(block: Block) -> dict[Any, Margin]:
    """Returns a margin for the last layer of each of the block's 4-bit experts.

    Rounding shrinks a weak sink far more often than it enlarges one, so first tokens are moved the way in which their
    sinks grow. A layer that hardly steers the sink's size is hardly changed.
    """
    downs = {block.skeleton.module(layer) for layer in block.layers if layer.projection == "down"} & block.experts
    schemes = {down: it for down, it in block.linears.items() if down in downs and it.weights in _FOUR_BIT_TYPES}
    sums: dict[Matrix, Any] = defaultdict(int)
    for (down,), inputs, (gradient,) in pass_both_ways(schemes, block.module, *block.lone_tokens):
        inputs, gradient = inputs.flatten(0, -2).float(), gradient.flatten(0, -2).float()
        outputs = functional.linear(inputs, down.weight.float())
        sizes = outputs.norm(dim=1, keepdim=True) + _TINY
        outputs /= sizes
        # Along the output itself, the gradient would only enlarge a sink that has already formed.
        steering = sizes * (gradient - outputs * (gradient * outputs).sum(1, keepdim=True))
        steering /= steering.norm(dim=1, keepdim=True).clamp(min=1)
        sums[down,] += torch.cat([torch.ones_like(sizes), inputs / sizes, steering], dim=1).sum(0)

    margins = {}
    for (down,), total in block.add_up(sums).items():
        tokens, inputs, steering = total.split([1, down.in_features, down.out_features])
        share = _MARGIN_WITH_4_BIT_INPUTS if schemes[down].activations in _FOUR_BIT_TYPES else _MARGIN
        if tokens >= _LEAST_TOKENS:
            margins[down] = Margin(inputs / tokens, share * steering / tokens)
    return margins
