"""Lays the codes and scales with which a layer was released out as Quark stores them. No weight changes."""

import math

import torch

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Scheme
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight
from hyperquant.model.layer import Layer
from hyperquant.model.storage import is_written, scale_suffix, stored_tensors
from hyperquant.quantize.quantized import QuantizedLayer
from hyperquant.quantize.quark_adapter.rounding import never_one
from hyperquant.runtime.reader import Values, read_stored
from hyperquant.schemes.dequantize import decode_scale, in_words, nibbles


def copy_layers(
    source: Checkpoint, schemes: dict[Layer, str], engine: Engine, device: torch.device
) -> list[QuantizedLayer]:
    """Returns these layers of a quantized source in these schemes, which must be able to hold their codes."""
    weights = {layer: source.encoded_weights[layer.tensor] for layer in schemes}
    names = {name for weight in weights.values() for name in (*weight.parts, weight.input_scale) if name}
    # The job has just decoded them, so they are in the page cache.
    stored = read_stored(source.parts[-1], names)
    layers = []
    for layer, name in schemes.items():
        scheme = catalog.schemes()[name]
        found = _parts_of(layer, weights[layer], scheme, stored, device)
        tensors = {}
        for suffix, header in stored_tensors(scheme, layer.rows, layer.columns, "F32").items():
            if is_written(layer, scheme, suffix):
                # Only a zero point can be missing, where all are zero.
                value = found.get(suffix)
                if value is None:
                    value = torch.zeros(header.shape, dtype=torch.int8 if header.dtype == "I8" else torch.int32)
                if value.numel() == 1:
                    # A scale for the whole matrix may become that of each row.
                    value = value.flatten().repeat(header.elements)
                stored_as = scale_suffix(scheme, engine) if suffix == "weight_scale" else suffix
                tensors[stored_as] = value.reshape(header.shape).contiguous()
        layers.append(QuantizedLayer(layer, name, tensors))
    return layers


def _parts_of(layer: Layer, weight: EncodedWeight, scheme: Scheme, stored: Values, device: torch.device) -> Values:
    """The layer's tensors under Quark's names and in its types, though not yet in its shapes."""
    codes, scales = _matrix_of(layer, weight, stored[weight.codes], stored[weight.scale])
    codes, scales = codes.to(device), scales.to(device)
    if scales.element_size() == 1 and scheme.scale != "e4m3":
        scales = scales.view(torch.uint8)
        if scheme.scale == "float":
            scales = decode_scale(scales, weight.scale_type)
    parts = {"weight": codes.view(torch.uint8) if scheme.weights == "fp4" else codes, "weight_scale": scales}

    zero_points = stored[weight.zero_point].to(device) if weight.zero_point else None
    if scheme.weights.endswith("int4") and weight.packing == "offset":
        parts |= _repacked(scheme, codes, scales, zero_points)
    elif zero_points is not None:
        parts["weight_zero_point"] = zero_points

    of_inputs = "input_scale_2" if scheme.two_stage else "input_scale"
    scales_of_layer = {"weight_scale_2": stored[weight.second_scale]} if weight.second_scale else {}
    if weight.input_scale:
        scales_of_layer[of_inputs] = never_one(stored[weight.input_scale].reshape(()))
    for suffix, value in scales_of_layer.items():
        # It stays in FP64 until it is written, so a format that stores the reciprocal gets the source's bits back.
        parts[suffix] = 1 / value.double() if weight.second_scale_divides else value
    return parts


def _matrix_of(
    layer: Layer, weight: EncodedWeight, codes: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's own codes and scales, where the source stacks all experts' in one tensor each."""
    if layer.expert is None or layer.first_row is None:
        return codes, scales

    height = weight.block[0]
    codes = codes[layer.expert.number].flatten(1)
    scales = scales.reshape(weight.shape[0], math.ceil(len(codes) / height), -1)[layer.expert.number]
    if layer.is_transposed and not weight.is_transposed:
        codes, scales, height = codes.T, scales.T, weight.block[1]
    first, end = layer.first_row, layer.first_row + layer.rows
    return codes[first:end], scales[first // height : math.ceil(end / height)]


def _repacked(scheme: Scheme, words: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None) -> Values:
    """compressed-tensors stores integers from 0 to 15 along the rows. Quark's signed ones are in two's complement."""
    codes = nibbles(words, "offset")
    if scheme.weights == "int4":
        codes ^= 8
    if scheme.per == "group":
        codes, scales = codes.T, scales.T
    parts = {"weight": in_words(codes, "reorder"), "weight_scale": scales}
    if zero_points is not None:
        parts["weight_zero_point"] = in_words(nibbles(zero_points.T, "offset"), "reorder")
    return parts
