"""What all of a block's routed experts learn from together: the tokens among which the router chooses.

An expert sees a small share of the text, and often fewer tokens than it has columns. So the block's own statistics
serve as a prior for each expert's, and count as one token for each column.

Its share is also a narrow one: another kind of text sends it other tokens, which wake other channels. So however many
tokens it has seen, balancing and `two_sided` take each channel to have some power besides what they showed.
"""

from dataclasses import dataclass

import torch

from hyperquant.model.scaling import ScalingGroup, norm_before_experts
from hyperquant.planning.plan import Plan
from hyperquant.quantize.moments import diagonal_of, with_tokens
from hyperquant.runtime.stream import Stream
from hyperquant.runtime.workers import Workers

EXPERT_DAMPING = 0.5
"""That power, as a share of the mean over the expert's channels."""


@dataclass(frozen=True)
class Pooled:
    """The output of the norm before a block's experts, over all tokens."""

    group: ScalingGroup
    moment: torch.Tensor
    """Its XᵀX if an algorithm `pools_experts`, or else the diagonal."""

    def add_to(self, moment: torch.Tensor, weight: torch.Tensor | float) -> torch.Tensor:
        """Returns an expert's own XᵀX plus this one, which is scaled so that its diagonal's mean is `weight`."""
        return moment + self.moment * (weight / self.moment.diagonal().mean().clamp(min=1e-30))


def observe_pooled(plan: Plan, stream: Stream, index: int, workers: Workers) -> Pooled | None:
    """Runs a loaded block as far as the norm before its experts. Returns None if no algorithm has a use for that."""
    if not (plan.balances_experts or plan.pools_experts):
        return None
    skeleton = stream.skeleton
    group = norm_before_experts(plan.anatomy.layers_in(index))
    if group is None or not any(layer.expert and layer in plan.selection.schemes for layer in group.readers):
        return None
    norm = skeleton.blocks[index].get_submodule(skeleton.norm_in_block(group.readers[0]))
    mine: dict[int, torch.Tensor] = {}
    for output in stream.outputs_of(norm, index):
        mine[index] = with_tokens(mine.get(index), output, whole=plan.pools_experts)
    moment = workers.add_up(mine, skeleton.device)[index]

    # With few tokens for its size, most of what lies off the diagonal is chance.
    power = diagonal_of(moment)
    power *= 1 + len(power) / power.sum().clamp(min=1)
    return Pooled(group, moment)
