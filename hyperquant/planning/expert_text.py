"""What routed experts can learn from the calibration text: their share of it, and whether their input is balanced."""

import math
from dataclasses import dataclass

from hyperquant.model.layer import Layer, experts_among
from hyperquant.model.scaling import fixed_readers, norm_before_experts
from hyperquant.planning.plan import Plan


@dataclass(frozen=True)
class ExpertText:
    """The average expert's share of the text, beside the widths of its layers."""

    tokens: int
    general_samples: int
    """The samples of the built-in text that are added to the recipe's own, and are counted in `tokens`."""
    pooled_tokens: int
    """How many tokens the whole block's statistics count as, in its first layers. It is 0 if they take none."""
    columns_alone: int
    """The width of the widest layer that has only the expert's own tokens."""
    samples_needed: int
    """The calibration samples that would give that layer one token for each column."""


def expert_text(plan: Plan) -> ExpertText | None:
    """Returns None unless an algorithm feeds errors forward in experts, and the config says how many a token gets."""
    condensed = plan.condensed
    rounded = [layer for layer in condensed.selection.schemes if layer.role == "experts"]
    if not (rounded and plan.feeds_errors_forward and plan.source.experts_per_token):
        return None
    layers = condensed.anatomy.layers_in(rounded[0].block)
    experts = [layer for layer in layers if layer.role == "experts"]
    calibration = plan.recipe.calibration
    in_a_sample = calibration.seq_len * min(plan.source.experts_per_token / (experts_among(layers) or 1), 1)

    group = norm_before_experts(layers)
    pooled = [layer for layer in experts if plan.pools_experts and group and layer in group.readers]
    alone = max(layer.columns for layer in experts if layer not in pooled)
    return ExpertText(
        tokens=round(calibration.all_samples * in_a_sample),
        general_samples=calibration.added_samples,
        pooled_tokens=pooled[0].columns if pooled else 0,
        columns_alone=alone,
        samples_needed=max(1, math.ceil(alone / in_a_sample) - calibration.added_samples),
    )


def obstacle_to_balancing(plan: Plan) -> Layer | None:
    """A layer that must stay as it is, and so keeps the recipe from balancing the input that it shares with experts."""
    condensed = plan.condensed
    selection = condensed.selection
    block = next((layer.block for layer in selection.schemes if layer.role == "experts"), None)
    group = norm_before_experts(condensed.anatomy.layers_in(block)) if plan.balances_experts else None
    return next(iter(fixed_readers(group, selection.schemes, selection.kept)), None) if group else None
