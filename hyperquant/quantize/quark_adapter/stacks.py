"""Rounds BF16 weights to FP8, MXFP4 or INT4 in one step, many matrices at a time, with scales from Quark's functions.

Quark rounds each weight, widens it, and rounds it again for the export. BF16 has the range and the spare bits to make
the second rounding change nothing, so these are Quark's bytes. Nothing here waits for a GPU.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase
from quark.torch.quantization.utils import even_round

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.model.layer import Layer
from hyperquant.model.storage import is_rounded_in_one_step, sharing_a_scale
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.reader import Values
from hyperquant.schemes.dequantize import in_words, row_chunks, values_at_once
from hyperquant.schemes.small_floats import codes_of, largest_along_rows


def can_encode(scheme: Scheme, weights: Iterable[torch.Tensor]) -> bool:
    """Returns whether `encode` can round these weights to this scheme."""
    return is_rounded_in_one_step(scheme) and all(weight.dtype == torch.bfloat16 for weight in weights)


def encode(name: str, weights: Mapping[Layer, torch.Tensor]) -> dict[Layer, Values]:
    """Returns each layer's codes and their scales, in the scheme of this name."""
    scheme = catalog.schemes()[name]
    scales_of_layers = _scales_of_layers(name, weights) if scheme.per == "tensor" else {}
    encoded: dict[Layer, Values] = {}
    for layers in _in_stacks(weights):
        stack = weights[layers[0]] if len(layers) == 1 else torch.cat([weights[layer] for layer in layers])
        if scheme.weights == "int4":
            encoded |= _to_int4(stack, scheme, layers)
            continue
        if scheme.per == "group":
            codes, scales = _to_mxfp4(stack, scheme)
        else:
            if scales_of_layers:
                scales = torch.cat([scales_of_layers[layer].expand(layer.rows) for layer in layers])
            else:
                scales = _scales(_largest_in_rows(stack))
            codes = _to_fp8(stack, scales)
        rows = [layer.rows for layer in layers]
        for layer, its_codes, its_scales in zip(layers, codes.split(rows), scales.split(rows), strict=True):
            encoded[layer] = {"weight": its_codes, "weight_scale": scales_of_layers.get(layer, its_scales)}
    return encoded


def _in_stacks(weights: Mapping[Layer, torch.Tensor]) -> Iterator[list[Layer]]:
    """Layers of one width, as many as make one chunk. A launch on a GPU takes longer than rounding a small expert."""
    open_stacks: dict[int, list[Layer]] = defaultdict(list)
    for layer, weight in weights.items():
        stack = open_stacks[layer.columns]
        if stack and (len(stack) + 1) * layer.elements > values_at_once(weight.device):
            yield list(stack)
            stack.clear()
        stack.append(layer)
    yield from open_stacks.values()


def _chunks(matrix: torch.Tensor) -> list[slice]:
    return row_chunks(len(matrix), matrix.shape[1], matrix.device)


def _largest_in_rows(matrix: torch.Tensor) -> torch.Tensor:
    return torch.cat([largest_along_rows(matrix[rows]) for rows in _chunks(matrix)])[:, 0]


def _scales_of_layers(name: str, weights: Mapping[Layer, torch.Tensor]) -> dict[Layer, torch.Tensor]:
    largest = {layer: _largest_in_rows(weight).amax() for layer, weight in weights.items()}
    for group in sharing_a_scale(dict.fromkeys(weights, name)):
        largest |= dict.fromkeys(group, torch.stack([largest[layer] for layer in group]).amax())
    return dict(zip(largest, _scales(torch.stack(list(largest.values()))), strict=True))


def _scales(largest: torch.Tensor, by_channel: str = "ptpc_fp8") -> torch.Tensor:
    """One call of Quark's observer for the scheme `by_channel`, to which each extreme is a channel."""
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.layer_config(by_channel).weight, largest.device)
    quantizer.observe(largest[:, None])
    scales: torch.Tensor = quantizer.scale
    return scales


def _to_fp8(matrix: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = torch.empty_like(matrix, dtype=torch.uint8)
    for rows in _chunks(matrix):
        codes[rows] = codes_of(matrix[rows] / scales[rows, None], "fp8_e4m3")
    return codes.view(torch.float8_e4m3fn)


def _to_mxfp4(matrix: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    groups = matrix.unflatten(1, (-1, scheme.group_size))
    scales = even_round(torch.cat([largest_along_rows(groups[rows]) for rows in _chunks(matrix)]), "fp4")
    divisors = scales.to(matrix.dtype)
    codes = matrix.new_empty(len(matrix), matrix.shape[1] // 2, dtype=torch.uint8)
    for rows in _chunks(matrix):
        # Two codes lie in each word of 32 bits, and its lowest byte is kept.
        pairs = codes_of(groups[rows] / divisors[rows], "fp4").flatten(1).view(torch.int32)
        codes[rows] = pairs.bitwise_or_(pairs >> 12)
    # E8M0 is the exponent of an FP32. Quark never stores the least one.
    return codes, (scales[..., 0].view(torch.int32) >> 23).clamp_(min=1).to(torch.uint8)


def _to_int4(stack: torch.Tensor, scheme: Scheme, layers: list[Layer]) -> dict[Layer, Values]:
    """Quark stores these transposed, with zero points that are all zero."""
    groups = stack.unflatten(1, (-1, scheme.group_size))
    largest = torch.cat([largest_along_rows(groups[rows]) for rows in _chunks(stack)])
    scales = _scales(largest.flatten(), "int4_wo_per_channel").view_as(largest)
    codes = torch.empty_like(stack, dtype=torch.int8)
    for rows in _chunks(stack):
        # Quark multiplies by the reciprocal, in FP32.
        codes[rows] = groups[rows].float().mul_(1 / scales[rows].float()).round_().clamp_(-8, 7).flatten(1)

    encoded = {}
    heights = [layer.rows for layer in layers]
    for layer, its_codes, its_scales in zip(layers, codes.split(heights), scales[..., 0].split(heights), strict=True):
        zero_points = stack.new_zeros(groups.shape[1], layer.rows // 8, dtype=torch.int32)
        words = in_words(its_codes.T & 15, "reorder")
        encoded[layer] = {"weight": words, "weight_scale": its_scales.T.contiguous(), "weight_zero_point": zero_points}
    return encoded
