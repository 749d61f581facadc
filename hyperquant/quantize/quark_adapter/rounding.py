"""Rounds weights to codes and scales, by calling Quark's quantizers on tensors. Each scheme has one encoder."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear
from quark.torch.quantization.post_calibration import realign_single_sequential_quantizer
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase, SequentialQuantize
from quark.torch.quantization.utils import MOE_EXPERT_INPUT_QUANTIZER_PATTERN
from quark.torch.utils.pack import Pack_4_bits

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine
from hyperquant.model.layer import Layer
from hyperquant.model.storage import is_written, scale_suffix, sharing_a_scale
from hyperquant.quantize.quantized import QuantizedLayer
from hyperquant.quantize.quark_adapter import fp8_groups, specs, stacks
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.dequantize import in_words


def round_layers(
    schemes: Mapping[Layer, str],
    weights: Mapping[Layer, torch.Tensor],
    input_ranges: Mapping[Layer, torch.Tensor],
    engine: Engine,
    quantizers: Mapping[Layer, Any],
) -> list[QuantizedLayer]:
    """Returns the codes and scales of the layers in `schemes`, under the names that `engine` reads.

    Static schemes need the `input_ranges`. Where algorithms have run, `quantizers` hold the grids that they chose.
    """
    by_scheme: dict[str, dict[Layer, torch.Tensor]] = defaultdict(dict)
    for layer, name in schemes.items():
        by_scheme[name][layer] = weights[layer]

    layers = []
    for name, matrices in by_scheme.items():
        scheme = catalog.schemes()[name]
        if not quantizers and stacks.can_encode(scheme, matrices.values()):
            encoded = stacks.encode(name, matrices)
        elif scheme.has_fp8_groups:
            encoded = fp8_groups.encode_layers(scheme, matrices, quantizers, scale_suffix(scheme, engine))
        else:
            encoded = _encode_one_by_one(name, matrices, quantizers)
        for layer, tensors in encoded.items():
            if scheme.static:
                tensors |= _input_scales(name, input_ranges[layer])
            kept = {suffix: value for suffix, value in tensors.items() if is_written(layer, scheme, suffix)}
            layers.append(QuantizedLayer(layer, name, {suffix: never_one(value) for suffix, value in kept.items()}))
    return layers


def add_quantizers(skeleton: Skeleton, schemes: Mapping[Layer, str], as_quark_layers: bool) -> None:
    """Gives each loaded layer a `weight_quantizer`, in which an algorithm can leave its grid.

    Quark's own algorithms need the layers to be Quark's too.
    """
    for layer, quantizer in _new_quantizers(schemes, skeleton.device).items():
        linear = skeleton.module(layer)
        if as_quark_layers and type(linear) is torch.nn.Linear:
            linear = QuantLinear.from_float(linear, specs.layer_config(schemes[layer]))
            for module in linear.modules():
                if isinstance(module, FakeQuantizeBase):
                    module.disable_fake_quant()
                    module.disable_observer()
            skeleton.model.set_submodule(skeleton.path(layer), linear)
        else:
            # As a child module it would show in the block's state.
            vars(linear)["weight_quantizer"] = quantizer
    for group in sharing_a_scale(schemes):
        linears = [skeleton.module(layer) for layer in group]
        for linear in linears:
            linear.under_one_scale = linears


def take_quantizer(linear: Any) -> Any:
    """Returns the quantizer that `add_quantizers` gave a layer. One that is no child module would outlive its block."""
    return vars(linear).pop("weight_quantizer", None) or linear.weight_quantizer


def under_its_scale(linear: Any, weight: torch.Tensor) -> torch.Tensor:
    """What to show an observer of this layer's `weight`: that or, under a shared scale, all the extremes."""
    group = getattr(linear, "under_one_scale", None)
    if group is None:
        return weight
    return _extremes([member.weight for member in group]).to(weight.dtype)


def widen_for_all_experts(
    ranges: dict[Layer, torch.Tensor], schemes: Mapping[Layer, str], path_of: Callable[[Layer], str]
) -> None:
    """In two stages of scales, Quark gives one input scale to the same layer of all experts that it knows as such."""
    peers = defaultdict(list)
    for layer, name in schemes.items():
        is_known = MOE_EXPERT_INPUT_QUANTIZER_PATTERN.match(f"{path_of(layer)}.input_quantizer")
        if is_known and layer.expert and layer in ranges and catalog.schemes()[name].two_stage:
            peers[layer.expert.leaf].append(layer)
    for layers in peers.values():
        ranges.update(dict.fromkeys(layers, _extremes([torch.stack([ranges[layer] for layer in layers])])[0]))


def attention_scale(seen: torch.Tensor, at_least: float = 0) -> torch.Tensor:
    """The FP8 scale for keys, values, queries or probabilities that have these extremes."""
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.attention_spec(), seen.device)
    quantizer.observe(seen)
    return never_one(quantizer.scale.clamp(min=at_least))


def _new_quantizers(schemes: Mapping[Layer, str], device: torch.device) -> dict[Layer, Any]:
    """Layers that an engine runs as one share the observer of NVFP4's second scale."""
    quantizers = {}
    observers: dict[Any, Any] = {}
    for layer, name in schemes.items():
        scheme = catalog.schemes()[name]
        if scheme.has_fp8_groups:
            quantizers[layer] = fp8_groups.WeightQuantizer(scheme)
            continue
        quantizers[layer] = quantizer = FakeQuantizeBase.get_fake_quantize(specs.layer_config(name).weight, device)
        if scheme.two_stage and scheme.per == "group" and layer.fused_matrix:
            quantizer[1].observer = observers.setdefault(layer.fused_matrix, quantizer[1].observer)
    return quantizers


def _encode_one_by_one(
    name: str, weights: Mapping[Layer, torch.Tensor], given: Mapping[Layer, Any]
) -> dict[Layer, Values]:
    """The steps of Quark's own flow: observe, round and widen, round again, and pack."""
    schemes = dict.fromkeys(weights, name)
    quantizers = given or _new_quantizers(schemes, next(iter(weights.values())).device)
    for group in sharing_a_scale(schemes):
        # An observer keeps the extremes of all that it has been shown.
        extremes = _extremes([weights[layer] for layer in group])
        for layer in group:
            quantizers[layer].observe(extremes)
    for layer, weight in weights.items():
        if not _has_a_grid(quantizers[layer]):
            _observe(quantizers[layer], weight)

    encoded = {}
    for layer, weight in weights.items():
        quantizer = quantizers[layer]
        if not isinstance(quantizer, SequentialQuantize):
            on_the_grid = quantizer.fake_quantize_with_qparams(weight, quantizer.scale, quantizer.zero_point)
        else:
            on_the_grid = weight
            if quantizer[1].is_scale_quant:
                quantizer[1].calculate_qparams(weight)
                realign_single_sequential_quantizer(quantizer)
        encoded[layer] = _packed("weight", specs.layer_config(name).weight, quantizer, on_the_grid)
    return encoded


def _input_scales(name: str, seen: torch.Tensor) -> Values:
    """Quark's observers keep only the extremes, which are repeated here to a width that any scheme's groups divide."""
    spec = specs.layer_config(name).input_tensors
    quantizer = FakeQuantizeBase.get_fake_quantize(spec, seen.device)
    _observe(quantizer, seen.repeat(1, 1, 16))
    return _packed("input", spec, quantizer, None)


def _has_a_grid(quantizer: Any) -> bool:
    stages = quantizer if isinstance(quantizer, SequentialQuantize) else [quantizer]
    return any(stage.scale.numel() > 1 or stage.scale.item() != 1 for stage in stages)


def _observe(quantizer: Any, values: torch.Tensor) -> None:
    quantizer.enable_observer()
    quantizer.disable_fake_quant()
    quantizer(values)


def _packed(role: str, spec: Any, quantizer: Any, weight: torch.Tensor | None) -> Values:
    """The tensors to store, by the end of their names. The second stage's scale of weights is weight_scale_2."""
    real = get_real_quantizer(spec, quantizer, True, weight is not None, torch.float32, torch.device("cpu"))
    tensors = {}
    for stage in real.modules():
        packer = getattr(stage, "pack_method", None)
        if isinstance(packer, Pack_4_bits):
            stage.pack_method = PackAtOnce(packer.qscheme, packer.dtype)
    if weight is not None:
        tensors["weight"] = real.to_real_quantize_params(weight)
    real.maybe_convert_and_transpose_scale()
    real.pack_zero_point()
    for key, value in real.state_dict().items():
        stage, _, part = key.rpartition(".")
        tensors[f"{role}_{part}_2" if stage == "1" else f"{role}_{part}"] = value
    return tensors


def _extremes(weights: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([torch.stack(weight.aminmax()) for weight in weights])


def never_one(value: torch.Tensor) -> torch.Tensor:
    """A scale of exactly 1.0 means "never calibrated" to whoever checks it, so a real one moves up a step."""
    if value.dim() > 0 or not value.is_floating_point():
        return value
    return torch.where(value == 1, 1 + torch.finfo(value.dtype).eps, value)


class PackAtOnce(Pack_4_bits):  # type: ignore[misc]
    """Packs 4-bit matrices to Quark's bytes. Quark loops in Python over every column."""

    def pack(self, to_pack: torch.Tensor, reorder: bool = True) -> Any:
        if to_pack.dim() != 2:
            return super().pack(to_pack, reorder)
        # The plan has made sure that the width divides by eight.
        return in_words(self.transpose(to_pack).int() & 15, "reorder" if reorder else "order")
