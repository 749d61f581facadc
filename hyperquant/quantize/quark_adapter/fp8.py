"""Rounds BF16 weights to FP8 in one step, with scales from Quark's observer.

Quark rounds each weight, widens it, and rounds it again for the export. BF16 has the range and the four spare
bits to make the second rounding change nothing, so these are Quark's bytes.
"""

from collections.abc import Mapping

import torch
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

from hyperquant.config import catalog
from hyperquant.model.layer import Layer
from hyperquant.quantize.quantized import QuantizedLayer
from hyperquant.quantize.quark_adapter import specs
from hyperquant.quantize.quark_adapter.rounding import avoid_default_scale
from hyperquant.quantize.ranges import Ranges
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.small_floats import LARGEST_FP8
from hyperquant.schemes.storage import sharing_a_scale

_WEIGHTS_IN_A_CPUS_CACHE = 1 << 19


def can_round(skeleton: Skeleton, layer: Layer, scheme: str) -> bool:
    """Returns whether `round_to_fp8` can do this layer: the scheme's weights are FP8, and the layer's are BF16."""
    return catalog.schemes()[scheme].weights == "fp8_e4m3" and skeleton.module(layer).weight.dtype == torch.bfloat16


def round_to_fp8(skeleton: Skeleton, schemes: Mapping[Layer, str], ranges: Ranges) -> list[QuantizedLayer]:
    """Returns the FP8 weights and scales of the loaded layers in `schemes`.

    `ranges` holds the calibrated inputs, which static schemes need. Nothing here waits for a GPU.
    """
    largest = {}
    for layer, scheme_name in schemes.items():
        scheme = catalog.schemes()[scheme_name]
        weight = skeleton.module(layer).weight
        largest_in_rows = torch.cat([piece.abs().amax(1) for piece in _pieces(weight, weight)])
        if scheme.per == "channel":
            largest[layer, "weight_scale"] = largest_in_rows
        else:
            largest[layer, "weight_scale"] = largest_in_rows.amax()
        if scheme.static:
            largest[layer, "input_scale"] = ranges.inputs[layer].abs().amax()
    for group in sharing_a_scale(schemes):
        keys = [(layer, "weight_scale") for layer in group]
        largest.update(dict.fromkeys(keys, torch.stack([largest[key] for key in keys]).amax()))

    quantized = {layer: QuantizedLayer(layer, scheme_name, {}) for layer, scheme_name in schemes.items()}
    for (layer, suffix), scale in _scales(largest).items():
        tensors = quantized[layer].tensors
        tensors[suffix] = avoid_default_scale(scale)
        if suffix == "weight_scale":
            tensors["weight"] = _rounded(skeleton.module(layer).weight, scale)
    return list(quantized.values())


def _scales(largest: Mapping[tuple[Layer, str], torch.Tensor]) -> dict[tuple[Layer, str], torch.Tensor]:
    """One call to Quark for a whole block, in which each extreme poses as a channel."""
    columns = []
    lengths = []
    for extreme in largest.values():
        columns.append(extreme.reshape(-1, 1))
        lengths.append(extreme.numel())
    channels = torch.cat(columns)
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.layer_config("ptpc_fp8").weight, channels.device)
    quantizer.observe(channels)

    scales = {}
    for name, scale in zip(largest, quantizer.scale.split(lengths), strict=True):
        scales[name] = scale.reshape(largest[name].shape).clone()
    return scales


def _rounded(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    row_scales = scale.expand(len(weight))[:, None]
    codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    pieces = zip(_pieces(codes, weight), _pieces(weight, weight), _pieces(row_scales, weight), strict=True)
    for code_rows, weight_rows, scale_rows in pieces:
        code_rows.copy_((weight_rows / scale_rows).clamp_(-LARGEST_FP8, LARGEST_FP8))
    return codes


def _pieces(rows: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On a CPU, splits `rows` into runs of as many rows as fit its cache, at the width of `weight`."""
    if not rows.is_cpu:
        return (rows,)
    return tuple(rows.split(max(1, _WEIGHTS_IN_A_CPUS_CACHE // weight.shape[1])))
