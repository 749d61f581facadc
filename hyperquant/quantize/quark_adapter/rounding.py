"""Has Quark quantize the layers of one block, and collects the tensors to store."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from quark.torch import ModelQuantizer
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase
from torch import nn

from hyperquant.config import catalog
from hyperquant.model.layer import Layer
from hyperquant.quantize.quantized import QuantizedLayer
from hyperquant.quantize.quark_adapter import specs
from hyperquant.quantize.quark_adapter.packing import quick_packing
from hyperquant.quantize.ranges import Ranges
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.storage import is_written, sharing_a_scale

_QUANTIZER_TENSOR = re.compile(r"(\w+)_quantizer\.(?:(\d)\.)?(\w+)")


def round_layers(
    skeleton: Skeleton, block: int | None, schemes: Mapping[Layer, str], calibrate: Callable[[], Ranges]
) -> list[QuantizedLayer]:
    """Quantizes the loaded layers in `schemes`, which lie in `block` or, for None, outside the blocks.

    `calibrate` is called once Quark's layers are in place, to run the algorithms and observe ranges.
    """
    model = _LayersToRound(skeleton, block, list(schemes))
    quantizer = _Quantizer(model.quark_config(schemes), calibrate, sharing_a_scale(schemes))
    quantizer.freeze(quantizer.quantize_model(model, [torch.zeros(1, 1)]))
    layers = []
    for layer, scheme in schemes.items():
        with quick_packing():
            packed = QParamsLinear.from_module(model.get_submodule(model.paths[layer]), "quark", "reorder")
        tensors = {}
        for key, value in packed.state_dict().items():
            suffix = _stored_name(key)
            if "scale" in suffix:
                value = avoid_default_scale(value)
            if suffix != "bias" and is_written(layer, catalog.schemes()[scheme], suffix):
                tensors[suffix] = value
        layers.append(QuantizedLayer(layer, scheme, tensors))
    return layers


def under_its_scale(linear: Any, weight: torch.Tensor) -> torch.Tensor:
    """What to show an observer of this layer's `weight`: that or, under a shared scale, all the extremes."""
    group = getattr(linear, "under_one_scale", None)
    if group is None:
        return weight
    return torch.stack([torch.stack(member.weight.aminmax()) for member in group]).to(weight.dtype)


def attention_scale(seen: torch.Tensor, at_least: float = 0) -> torch.Tensor:
    """The FP8 scale for keys, values, queries or probabilities that have these extremes."""
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.attention_spec(), seen.device)
    quantizer.observe(seen)
    return avoid_default_scale(quantizer.scale.clamp(min=at_least))


def avoid_default_scale(scale: torch.Tensor) -> torch.Tensor:
    """A scale of exactly 1.0 means "never calibrated" to whoever checks it, so a real one moves up a step."""
    if scale.dim() > 0 or not scale.is_floating_point():
        return scale
    return torch.where(scale == 1, 1 + torch.finfo(scale.dtype).eps, scale)


def _stored_name(key: str) -> str:
    """For example, weight_quantizer.1.scale is stored as weight_scale_2."""
    match = _QUANTIZER_TENSOR.fullmatch(key)
    if match is None:
        return key
    quantized, stage, part = match.groups()
    if stage == "1":
        return f"{quantized}_{part}_2"
    return f"{quantized}_{part}"


class _LayersToRound(nn.Module):
    """What Quark takes for the model: one block, and a linear stand-in for the head or a router."""

    def __init__(self, skeleton: Skeleton, block: int | None, layers: list[Layer]) -> None:
        super().__init__()
        if block is not None:
            self.block = skeleton.blocks[block]
        self.stand_ins = nn.ModuleList()
        self.ranges = Ranges({}, {})
        self.paths: dict[Layer, str] = {}
        for layer in layers:
            module = skeleton.module(layer)
            if block is not None and type(module) is nn.Linear:
                self.paths[layer] = f"block.{skeleton.path_in_block(layer)}"
            else:
                self.paths[layer] = f"stand_ins.{len(self.stand_ins)}"
                stand_in = nn.Linear(layer.columns, layer.rows, bias=False, device="meta")
                # A parameter of its own, since Quark would otherwise round a tied embedding too.
                stand_in.weight = nn.Parameter(module.weight.clone(), requires_grad=False)
                self.stand_ins.append(stand_in)

    def quark_config(self, schemes: Mapping[Layer, str]) -> Any:
        main, *_ = schemes.values()
        config = specs.scheme_config(main)
        config.layer_quant_config = {}
        for layer, scheme in schemes.items():
            if scheme != main:
                config.layer_quant_config[self.paths[layer]] = specs.layer_config(scheme)
        chosen = set(self.paths.values())
        config.exclude = []
        for name, module in self.named_modules():
            if hasattr(module, "weight") and name not in chosen:
                config.exclude.append(name)
        for other in map(specs.scheme_config, set(schemes.values())):
            if other.shared_scale_groups:
                config.shared_scale_groups = other.shared_scale_groups + self._fused_leaves()
                config.sync_moe_expert_input_amax = other.sync_moe_expert_input_amax
        return config

    def _fused_leaves(self) -> list[list[str]]:
        """The last words of the modules that engines run as one, with one second scale. Quark knows only Llama's."""
        groups = defaultdict(list)
        for layer, path in self.paths.items():
            if layer.is_dense and layer.fused_group:
                groups[layer.fused_group].append(path.rpartition(".")[2])
        return list(groups.values())

    def forward(self, _batch: torch.Tensor) -> None:
        """Quark's calibration pass. Its observers keep only the extremes, so they are shown only those."""
        for layer, path in self.paths.items():
            if layer in self.ranges.inputs:
                # Repeated to a width that any scheme's groups divide.
                seen = self.ranges.inputs[layer]
                self.get_submodule(path).get_quant_input(seen.repeat(1, 1, 16))  # type: ignore[operator]


class _Quantizer(ModelQuantizer):  # type: ignore[misc]
    def __init__(self, config: Any, calibrate: Callable[[], Ranges], sharing: list[list[Layer]]) -> None:
        super().__init__(config)
        self._calibrate = calibrate
        self._sharing = sharing

    def _apply_advanced_quant_algo(self, model: _LayersToRound, _dataloader: Any) -> _LayersToRound:
        for module in model.modules():
            if isinstance(module, FakeQuantizeBase):
                module.disable_fake_quant()
                module.disable_observer()
        groups: list[list[Any]] = [
            [model.get_submodule(model.paths[layer]) for layer in group] for group in self._sharing
        ]
        for group in groups:
            for linear in group:
                linear.under_one_scale = group
        model.ranges = self._calibrate()
        for linear in chain.from_iterable(groups):
            # An observer keeps the extremes of all that it has been shown.
            linear.weight_quantizer.observe(under_its_scale(linear, linear.weight))
        return model
