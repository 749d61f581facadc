"""Rounds BF16 weights to FP8 or MXFP4 in one step, many matrices at a time, with scales from Quark's functions.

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
from hyperquant.schemes.dequantize import row_chunks, values_at_once
from hyperquant.schemes.small_floats import codes_of, largest_along_rows


def can_encode(scheme: Scheme, weights: Iterable[torch.Tensor]) -> bool:
    """Returns whether `encode` can round these weights to this scheme."""
    return is_rounded_in_one_step(scheme) and all(weight.dtype == torch.bfloat16 for weight in weights)


def encode(name: str, weights: Mapping[Layer, torch.Tensor]) -> dict[Layer, Values]:
    """Returns each layer's codes and their scales, in the scheme of this name."""
    scheme = catalog.schemes()[name]
    scales_of_layers = _scales_of_layers(name, weights) if scheme.per == "tensor" else {}
    encoded = {}
    for layers in _in_stacks(weights):
        stack = weights[layers[0]] if len(layers) == 1 else torch.cat([weights[layer] for layer in layers])
        if scheme.per == "group":
            codes, scales = _to_mxfp4(stack, scheme)
        else:
            if scales_of_layers:
                scales = torch.cat([scales_of_layers[layer].expand(layer.rows) for layer in layers])
            else:
                scales = _fp8_scales(_largest_in_rows(stack))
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
    return dict(zip(largest, _fp8_scales(torch.stack(list(largest.values()))), strict=True))


def _fp8_scales(largest: torch.Tensor) -> torch.Tensor:
    """One call of Quark's observer, to which each extreme is a channel."""
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.layer_config("ptpc_fp8").weight, largest.device)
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
