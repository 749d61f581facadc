"""Loads the layers of an export in our schemes so that they compute what they will in an engine."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial

import torch

from hyperquant.config.catalog import Scheme, name_of
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.quantization_config import CODES
from hyperquant.model.layer import Layer
from hyperquant.model.storage import INPUT_ROTATION, WEIGHT_SCALES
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
    def scheme_of(self, layer: Layer, values: Values) -> Scheme | None:
        """The layer's scheme, or None if it is not quantized."""

    @abstractmethod
    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        """The static scale by which the layer's input is divided, if it has one."""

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
        groups: dict[tuple[Scheme, Hashable], list[Layer]] = {}
        for layer in layers:
            scheme = self.scheme_of(layer, values)
            if scheme:
                is_rotated = f"{layer.name}.{INPUT_ROTATION}" in values
                same_input = (layer.fused_group or layer, layer.writes_residual, is_rotated)
                groups.setdefault((scheme, same_input), []).append(layer)

        roundings: dict[Layer, Rounding] = {}
        for (scheme, _), group in groups.items():
            name = name_of(scheme)
            if name and self._inputs_as:
                name = self._inputs_as(name, group[0].kind)
            scales = [each for layer in group if (each := self.input_scale(layer, values)) is not None]
            scale = torch.stack(scales).amax(0) if scales else None
            rotation = values.get(f"{group[0].name}.{INPUT_ROTATION}")
            rounding = activations.input_rounding(name, scale, rotation, device)
            if rounding is None:
                continue
            if self.forgives_outliers and scale is not None and scheme.weights == "int8":
                rounding = partial(_clipped_if_the_step_fits, rounding, scale.to(device, copy=True).squeeze())
            if len(group) > 1:
                rounding = OncePerInput(rounding)
            roundings |= dict.fromkeys(group, rounding)
        return roundings


class SchemeDecoder(RoundingDecoder):
    """Also decodes the weights, once, on the device that they are loaded to."""

    def __init__(self, contents: ExportContents, plan: Plan | None = None) -> None:
        super().__init__(plan)
        self._contents = contents
        self._declared = declared = contents.declared
        # Another tool's config may declare layers under other names than the source's.
        paired = contents.quantized if contents.source else ()
        self._stored_names = {layer.source.name: layer.name for layer in paired if layer.source}
        self._weight_suffixes = (*CODES, *WEIGHT_SCALES, declared.second_scale, "weight_zero_point")
        # Only the eager implementation ever holds the probabilities.
        if declared.quantizes_attention:
            self.attention = "eager"

    def scheme_of(self, layer: Layer, values: Values) -> Scheme | None:
        if not any(f"{layer.name}.{suffix}" in values for suffix in WEIGHT_SCALES):
            return None
        scheme = self._declared.layer_scheme(self._stored_names.get(layer.name, layer.name))
        assert scheme is not None
        return scheme

    def input_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        return self._contents.input_scale(layer, values)

    def output_scale(self, layer: Layer, values: Values) -> torch.Tensor | None:
        return self._contents.output_scale(layer, values)

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        scheme = self.scheme_of(layer, values)
        if scheme:
            names = {suffix: f"{layer.name}.{suffix}" for suffix in self._weight_suffixes}
            stored = {suffix: values[name].to(device) for suffix, name in names.items() if name in values}
            encoding = self._declared.encoding(scheme, (layer.rows, layer.columns), stored)
            values[layer.weight_name] = dequantize(encoding, stored, skeleton.dtype)
        super().decode(skeleton, layer, values, device)


def _clipped_if_the_step_fits(rounding: Rounding, step: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Under a scale that is right, one outlier can leave all other values less than a step. That is no fault."""
    return torch.where(16 * step <= values.abs().amax(), values.clamp(-128 * step, 127 * step), rounding(values))
