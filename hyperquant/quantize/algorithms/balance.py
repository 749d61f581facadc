"""Gives each channel the same size in a layer's input as in its weights, by a factor folded into the layer before.

Where a group shares one scale, the output's error goes with Σ(x/s)² times Σ(w·s)². That is least at s² = x/w, for root
mean squares x and w, so there is nothing to search. It is SmoothQuant with those in place of the maxima.
"""

from collections.abc import Mapping
from typing import Any

import torch
from quark.torch.algorithm.awq.scale import scale_ln_fcs
from torch import nn

# Relative to the mean. A channel that the calibration text left all but silent may not always be so.
_LEAST_POWER = 1e-4


def apply_balance(
    block: nn.Module, groups: list[dict[str, Any]], moments: Mapping[Any, torch.Tensor], config: Any
) -> None:
    """`groups` are as Quark's smoothing takes them. `moments` are updated to what the layers will now see."""
    # A layer's rows are scaled for its readers' sake before its own columns are weighed.
    for group in reversed(groups):
        feeder: Any = block.get_submodule(group["prev_op"])
        readers: list[Any] = [block.get_submodule(path) for path in group["layers"]]
        if (moment := moments.get(readers[0])) is None:
            continue
        inputs = moment.diagonal() if moment.dim() == 2 else moment
        weights = torch.stack([reader.weight.float().square().sum(0) for reader in readers]).sum(0)
        # Several query heads read each head of values.
        heads = config.num_key_value_heads if group["prev_op"].endswith("v_proj") else 1
        copies = max(1, len(inputs) // len(feeder.weight))
        own = balancing_factors(*(power.view(heads, copies, -1).mean(1) for power in (inputs, weights)))
        own = own.to(feeder.weight.dtype)
        factors = own[:, None].expand(heads, copies, -1).flatten()
        if isinstance(feeder, nn.Linear):
            # In a fused gate and up, the last rows are the ones that multiply.
            for part in (feeder.weight.T, *([] if feeder.bias is None else [feeder.bias])):
                part[..., -own.numel() :] /= own.flatten()
            readers[0].weight *= factors
        else:
            scale_ln_fcs(feeder, readers, factors)
        moment /= torch.outer(factors.float(), factors.float()) if moment.dim() == 2 else factors.float().square()


def balancing_factors(input_power: torch.Tensor, weight_power: torch.Tensor) -> torch.Tensor:
    factors: torch.Tensor = (_with_floor(input_power) / _with_floor(weight_power)) ** 0.25
    return factors / factors.log().mean().exp()


def _with_floor(power: torch.Tensor) -> torch.Tensor:
    return power.clamp(min=_LEAST_POWER * power.mean() + torch.finfo(power.dtype).tiny)
