"""Rounds activations as an export's Quark config says, which is what an engine does while it runs the export."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from quark.torch.quantization.config.config import QLayerConfig
from quark.torch.quantization.model_transformation import prepare_for_attention_quant
from torch import nn

from hyperquant.config.catalog import Scheme
from hyperquant.quantize.quark_adapter import specs
from hyperquant.schemes import hadamard, small_floats
from hyperquant.schemes.fp8_groups import round_activations

Rounding = Callable[[torch.Tensor], torch.Tensor]


def round_inputs(module: nn.Module, config: dict[str, Any], scale: torch.Tensor | None, device: torch.device) -> None:
    """Makes the module round its input, if its Quark `config` says so. `scale` is the static one, if there is one."""
    spec = QLayerConfig.from_dict(config).input_tensors
    if spec:
        _hook_inputs(module, token_rounding(spec, scale, device))


def round_inputs_in_fp8_groups(module: nn.Module, scheme: Scheme) -> None:
    """Makes a module in fp8_block or mxfp8 round its input, with the engines' scales and not Quark's."""
    _hook_inputs(module, partial(round_activations, scheme))


def rotate_inputs(module: nn.Module, matrix: torch.Tensor) -> None:
    """Makes the module rotate its input by a stored Hadamard matrix. Hooks that are added later see it rotated."""
    _hook_inputs(module, partial(hadamard.rotate, matrix=matrix))


def _hook_inputs(module: nn.Module, round_tokens: Rounding) -> None:
    def round_first_argument(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return round_tokens(args[0]), *args[1:]

    module.register_forward_pre_hook(round_first_argument)


def round_outputs(module: nn.Module, scale: torch.Tensor, device: torch.device) -> None:
    """Makes the module round its output to FP8, as attention holds keys, values and queries."""
    round_tokens = token_rounding(specs.attention_spec(), scale, device)

    def round_output(_module: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
        return round_tokens(output)

    module.register_forward_hook(round_output)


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
        last_stage = quantizer
        if isinstance(spec, list):
            last_stage = quantizer[-1]
        last_stage.scale = scale.to(device, copy=True)
        if hasattr(last_stage, "zero_point"):
            last_stage.zero_point.zero_()
    return quantizer
