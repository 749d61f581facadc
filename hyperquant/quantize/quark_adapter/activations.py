"""Rounds activations as an export's Quark config says, which is what an engine does while it runs the export."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from quark.torch.quantization.model_transformation import prepare_for_attention_quant
from torch import nn

from hyperquant.config import catalog
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.experts import Rounding
from hyperquant.schemes import hadamard, small_floats
from hyperquant.schemes.fp8_groups import round_activations


def input_rounding(
    scheme: str | None, scale: torch.Tensor | None, rotation: torch.Tensor | None, device: torch.device
) -> Rounding | None:
    """What an engine does to a layer's input, which it rounds as `scheme` does, or None if it does nothing.

    `scale` is the layer's static input scale and `rotation` its stored Hadamard matrix, if it has them.
    """
    rounding: Rounding | None = None
    if scheme and catalog.schemes()[scheme].has_fp8_groups:
        # These take the engines' scales, not Quark's.
        rounding = partial(round_activations, catalog.schemes()[scheme])
    elif scheme and specs.layer_config(scheme).input_tensors:
        rounding = token_rounding(specs.layer_config(scheme).input_tensors, scale, device)
    if rotation is None:
        return rounding
    matrix = rotation.to(device, copy=True)
    if rounding is None:
        return lambda values: hadamard.rotate(values, matrix)
    return lambda values: rounding(hadamard.rotate(values, matrix))


def round_outputs(module: nn.Module, scale: torch.Tensor, device: torch.device) -> None:
    """Makes the module round its output to FP8, as attention holds keys, values and queries."""
    round_tokens = token_rounding(specs.attention_spec(), scale, device)
    module.register_forward_hook(lambda _module, _args, output: round_tokens(output))


def round_probabilities(attention: nn.Module, model_config: Any, scale: torch.Tensor, device: torch.device) -> None:
    """Makes an attention module round its probabilities to FP8. It must be the eager implementation."""
    # Quark finds attention by its name, which in Nemotron-H is `mixer`.
    as_a_model: Any = nn.ModuleDict({"attention": attention})
    as_a_model.config = model_config
    config = SimpleNamespace(softmax_quant_spec=specs.attention_spec())
    prepare_for_attention_quant(as_a_model, config, partial(_quantizer, scale=scale, device=device))


def token_rounding(spec: Any, scale: torch.Tensor | None, device: torch.device) -> Rounding:
    """A function that rounds activations of any shape as Quark's `spec` says, by a quicker way where there is one."""
    if scale is not None:
        scale = scale.to(device, copy=True)
    # Only NVFP4 rounds activations in two stages.
    if isinstance(spec, list):
        assert scale is not None
        return partial(small_floats.round_to_nvfp4, second_scale=scale, group_size=spec[0].group_size)
    kind = spec.dtype.value
    per = spec.qscheme.value
    if kind == "fp8_e4m3" and per == "per_tensor" and scale is not None:
        return partial(small_floats.round_to_fp8, scale=scale)
    if kind == "fp8_e4m3" and per == "per_channel":
        return small_floats.round_tokens_to_fp8
    if kind.startswith(("fp4", "fp6")) and spec.scale_format == "e8m0":
        return partial(small_floats.round_to_mx, kind=kind, group_size=spec.group_size)
    return quarks_rounding(spec, scale, device)


def quarks_rounding(spec: Any, scale: torch.Tensor | None, device: torch.device) -> Rounding:
    """A function that rounds activations of any shape with Quark's own quantizer for `spec`."""
    quantizer = _quantizer(spec, scale, device)

    def round_tokens(values: torch.Tensor) -> torch.Tensor:
        # Quark's "per token" is axis 1, which is the tokens only for a batch of one: for an expert it is the channels.
        rounded: torch.Tensor = quantizer(values.reshape(1, -1, values.shape[-1]))
        return rounded.to(values.dtype).view(values.shape)

    return round_tokens


def _quantizer(spec: Any, scale: torch.Tensor | None, device: torch.device) -> Any:
    quantizer = get_real_quantizer(
        spec, None, reorder=True, real_quantized=False, float_dtype=torch.float32, device=device
    )
    if scale is not None:
        last_stage = quantizer[-1] if isinstance(spec, list) else quantizer
        last_stage.scale = scale.to(device, copy=True)
        if hasattr(last_stage, "zero_point"):
            last_stage.zero_point.zero_()
    return quantizer
