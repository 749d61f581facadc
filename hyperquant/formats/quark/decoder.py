"""Loads a Quark export's layers so that they compute what they will in an engine."""

import json
from collections.abc import Hashable, Sequence
from weakref import ref

import torch

from hyperquant.formats.quark.declaration import QuarkConfig, scheme_of
from hyperquant.model.layer import Layer
from hyperquant.quantize.quark_adapter import activations
from hyperquant.runtime.experts import Rounding
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.dequantize import dequantize
from hyperquant.schemes.storage import INPUT_ROTATION, WEIGHT_SCALES, scale_suffix_in

_WEIGHT_SUFFIXES = ("weight", *WEIGHT_SCALES, "weight_scale_2", "weight_zero_point")
_INPUT_SCALES = ("input_scale", "input_scale_2")


class QuarkDecoder(Decoder):
    """Weights are decoded once, on the device that they are loaded to. Activations are rounded as they pass."""

    def __init__(self, declared: QuarkConfig) -> None:
        self._declared = declared
        # Only the eager implementation ever holds the probabilities.
        if declared.quantizes_attention:
            self.attention = "eager"

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        if _is_quantized(layer, values):
            scheme = scheme_of(self._declared.layer_config(layer.name))
            assert scheme is not None
            stored = {}
            for suffix, tensor in _tensors_of(layer, values, _WEIGHT_SUFFIXES).items():
                stored[suffix] = tensor.to(device)
            values[layer.weight_name] = dequantize(scheme, stored).to(skeleton.dtype)

        output_scale = values.get(f"{layer.name}.output_scale")
        if output_scale is not None:
            for module in skeleton.attention_operands(layer):
                activations.round_outputs(module, output_scale, device)
            scale = values.pop(f"{layer.parent}.prob_output_scale", None)
            if scale is not None:
                attention = skeleton.model.get_submodule(skeleton.path(layer).rpartition(".")[0])
                activations.round_probabilities(attention, skeleton.model.config, scale, device)

    def input_roundings(self, layers: Sequence[Layer], values: Values, device: torch.device) -> dict[Layer, Rounding]:
        """Layers that an engine runs as one share a rounding, which has the largest of their input scales."""
        groups: dict[Hashable, list[Layer]] = {}
        for layer in layers:
            if _is_quantized(layer, values):
                spec = json.dumps(self._declared.layer_config(layer.name).get("input_tensors"))
                is_rotated = f"{layer.name}.{INPUT_ROTATION}" in values
                key = (layer.fused_group or layer, layer.writes_residual, spec, is_rotated)
                groups.setdefault(key, []).append(layer)

        roundings: dict[Layer, Rounding] = {}
        for group in groups.values():
            config = self._declared.layer_config(group[0].name)
            scheme = scheme_of(config)
            assert scheme is not None
            rotation = values.get(f"{group[0].name}.{INPUT_ROTATION}")
            rounding = activations.input_rounding(scheme, config, _largest_input_scale(group, values), rotation, device)
            if rounding is None:
                continue
            if len(group) > 1:
                rounding = _OncePerInput(rounding)
            for layer in group:
                roundings[layer] = rounding
        return roundings


class _OncePerInput:
    """Rounds a tensor once, however many layers read it. The result is kept only as long as the tensor is."""

    def __init__(self, rounding: Rounding) -> None:
        self._rounding = rounding
        self._last: tuple[ref[torch.Tensor], torch.Tensor] | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if self._last is None or self._last[0]() is not values:
            self._last = (ref(values, self._forget), self._rounding(values))
        return self._last[1]

    def _forget(self, _values: object) -> None:
        self._last = None


def _is_quantized(layer: Layer, values: Values) -> bool:
    return bool(scale_suffix_in(_tensors_of(layer, values, _WEIGHT_SUFFIXES)))


def _tensors_of(layer: Layer, values: Values, suffixes: Sequence[str]) -> Values:
    found = {}
    for suffix in suffixes:
        if f"{layer.name}.{suffix}" in values:
            found[suffix] = values[f"{layer.name}.{suffix}"]
    return found


def _largest_input_scale(group: list[Layer], values: Values) -> torch.Tensor | None:
    scales: list[torch.Tensor] = []
    for layer in group:
        scales += _tensors_of(layer, values, _INPUT_SCALES).values()
    if not scales:
        return None
    return torch.stack(scales).amax(0)
