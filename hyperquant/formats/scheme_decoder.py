"""Loads the layers of an export in our schemes so that they compute what they will in an engine."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from hyperquant.config.catalog import name_of
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.model.checkpoint import EncodedWeight
from hyperquant.model.layer import Layer
from hyperquant.model.storage import INPUT_ROTATION, scale_suffix_in
from hyperquant.planning.plan import Plan
from hyperquant.quantize.quark_adapter import activations
from hyperquant.runtime.experts import Rounding
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import OncePerInput
from hyperquant.schemes.dequantize import dequantize


class RoundingDecoder(Decoder, ABC):
    """Rounds activations and the KV cache as the plan's engine does, or else as the checkpoint declares."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._inputs_as = plan.inputs_as if plan else None
        self._unscaled_cache = set(plan.selection.unscaled_cache if plan else ())
        self.forgives_outliers = False
        """Whether inputs under a static INT8 scale that fits their largest value are only clipped, and not rounded."""

    @abstractmethod
    def weight_of(self, layer: Layer, values: Values) -> EncodedWeight | None:
        """How the layer is stored, with the name of its scheme, or None if it is not quantized."""

    @abstractmethod
    def scale_named(self, name: str, values: Values) -> torch.Tensor | None:
        """The checkpoint's static scale of this name, if it has one."""

    @abstractmethod
    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        """The scale with which attention holds the layer's output in FP8, if it does."""

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        output_scale = torch.ones(()) if layer in self._unscaled_cache else self.output_scale(layer, values)
        if output_scale is not None:
            for module in skeleton.attention_operands(layer):
                activations.round_outputs(module, output_scale, device)
            scale = values.pop(f"{layer.parent}.prob_output_scale", None)
            if scale is not None:
                attention = skeleton.model.get_submodule(skeleton.path(layer).rpartition(".")[0])
                activations.round_probabilities(attention, skeleton.model.config, scale, device)

    def input_roundings(self, layers: Sequence[Layer], values: Values, device: torch.device) -> dict[Layer, Rounding]:
        """Layers that an engine runs as one share a rounding, which has the largest of their input scales."""
        groups: dict[Hashable, dict[Layer, EncodedWeight]] = defaultdict(dict)
        for layer in layers:
            if weight := self.weight_of(layer, values):
                is_rotated = f"{layer.name}.{INPUT_ROTATION}" in values
                groups[weight.scheme, layer.fused_group or layer, layer.writes_residual, is_rotated][layer] = weight

        roundings: dict[Layer, Rounding] = {}
        for group in groups.values():
            first, weight = next(iter(group.items()))
            scheme = weight.scheme
            if scheme and self._inputs_as:
                scheme = self._inputs_as(scheme, first.kind)
            scale = self._largest_input_scale(group.values(), values)
            rounding = activations.input_rounding(scheme, scale, values.get(f"{first.name}.{INPUT_ROTATION}"), device)
            if rounding is None:
                continue
            if self.forgives_outliers and scale is not None and weight.element == "int8":
                rounding = partial(_clipped_if_the_step_fits, rounding, scale.to(device, copy=True))
            if len(group) > 1:
                rounding = OncePerInput(rounding)
            roundings |= dict.fromkeys(group, rounding)
        return roundings

    def _largest_input_scale(self, weights: Iterable[EncodedWeight], values: Values) -> torch.Tensor | None:
        scales = []
        for weight in weights:
            if weight.input_scale and (scale := self.scale_named(weight.input_scale, values)) is not None:
                scales.append(1 / scale if weight.second_scale_divides else scale)
        return torch.stack(scales).amax(0) if scales else None


class SchemeDecoder(RoundingDecoder):
    """Also decodes the weights, once, on the device that they are loaded to."""

    def __init__(self, contents: ExportContents, plan: Plan | None = None) -> None:
        super().__init__(plan)
        self._declared = contents.declared
        self._name_of = cache(name_of)
        # Another tool's config may declare layers under other names than the source's.
        paired = contents.quantized if contents.source else ()
        self._stored_names = {layer.source.name: layer.name for layer in paired if layer.source}
        # Only the eager implementation ever holds the probabilities.
        if self._declared.quantizes_attention:
            self.attention = "eager"

    def weight_of(self, layer: Layer, values: Values) -> EncodedWeight | None:
        if not scale_suffix_in(values, f"{layer.name}."):
            return None
        scheme = self._declared.layer_scheme(self._stored_names.get(layer.name, layer.name))
        assert scheme is not None
        weight = self._declared.encoding(scheme, (layer.rows, layer.columns), values, f"{layer.name}.")
        return replace(weight, scheme=self._name_of(scheme))

    def scale_named(self, name: str | None, values: Values) -> torch.Tensor | None:
        # Without its axis, a scale in FP32 leaves the activations in their own type.
        return values[name].squeeze() if name in values else None

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        return self.scale_named(self._declared.output_scale(layer), values)

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        if weight := self.weight_of(layer, values):
            stored = {name: values[name].to(device) for name in weight.parts}
            values[layer.weight_name] = dequantize(weight, stored, skeleton.dtype)
        super().decode(skeleton, layer, values, device)


def _clipped_if_the_step_fits(rounding: Rounding, step: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Under a scale that is right, one outlier can leave all other values less than a step. That is no fault."""
    return torch.where(16 * step <= values.abs().amax(), values.clamp(-128 * step, 127 * step), rounding(values))
