"""Rounds BF16 weights to FP8 in one step, with scales from Quark's observer.

Quark rounds each weight, widens it, and rounds it again for the export. BF16 has the range and the four spare
bits to make the second rounding change nothing, so these are Quark's bytes.
"""

from collections.abc import Mapping

import torch
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

from hyperquant.config import catalog
from hyperquant.model.anatomy import Layer
from hyperquant.quantize.quark_adapter import specs
from hyperquant.quantize.quark_adapter.rounding import avoid_default_scale
from hyperquant.quantize.ranges import Ranges
from hyperquant.runtime.skeleton import Skeleton

_LARGEST = 448
_WEIGHTS_IN_A_CPUS_CACHE = 1 << 19


def can_round(skeleton: Skeleton, layer: Layer, scheme: str) -> bool:
    return catalog.schemes()[scheme].weights == "fp8_e4m3" and skeleton.module(layer).weight.dtype == torch.bfloat16


def round_to_fp8(skeleton: Skeleton, schemes: Mapping[Layer, str], ranges: Ranges) -> dict[str, torch.Tensor]:
    """Nothing here waits for a GPU."""
    weights, largest = {}, {}
    for layer, name in schemes.items():
        scheme = catalog.schemes()[name]
        weights[layer.name] = weight = skeleton.module(layer).weight
        in_rows = torch.cat([piece.abs().amax(1) for piece in _pieces(weight, weight)])
        largest[f"{layer.name}.weight_scale"] = in_rows if scheme.per == "channel" else in_rows.amax()
        if scheme.static:
            largest[f"{layer.name}.input_scale"] = ranges.inputs[layer].abs().amax()
    tensors = _scales(largest)
    for name, weight in weights.items():
        scale = tensors[f"{name}.weight_scale"].expand(len(weight))[:, None]
        tensors[f"{name}.weight"] = codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        for into, piece, step in zip(*(_pieces(part, weight) for part in (codes, weight, scale)), strict=True):
            into.copy_((piece / step).clamp_(-_LARGEST, _LARGEST))
    return {name: avoid_default_scale(value) for name, value in tensors.items()}


def _scales(largest: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One call to Quark for a whole block, in which each extreme poses as a channel."""
    channels = torch.cat([extreme.reshape(-1, 1) for extreme in largest.values()])
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.layer_config("ptpc_fp8").weight, channels.device)
    quantizer.observe(channels)
    scales = quantizer.scale.split([extreme.numel() for extreme in largest.values()])
    return {name: scale.reshape(largest[name].shape).clone() for name, scale in zip(largest, scales, strict=True)}


def _pieces(rows: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(rows.split(max(1, _WEIGHTS_IN_A_CPUS_CACHE // weight.shape[1]))) if rows.is_cpu else (rows,)
