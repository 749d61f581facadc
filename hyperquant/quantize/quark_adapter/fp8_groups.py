"""Stands in for Quark where a layer is in fp8_block or mxfp8: its weight quantizer, its rounding and its config."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from quark.torch.quantization.config.config import OCP_MXFP8E4M3Spec, QLayerConfig, QTensorConfig
from quark.torch.quantization.config.type import Dtype, QSchemeType, RoundType, ScaleType
from quark.torch.quantization.observer import PerBlock2DMinMaxObserver, PerGroupMinMaxObserver

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import Values
from hyperquant.schemes.fp8_groups import encode, weight_scales

_in_fp8 = partial(QTensorConfig, dtype=Dtype.fp8_e4m3, symmetric=True, round_method=RoundType.half_even)


class WeightQuantizer:
    """As much of Quark's quantizer as an algorithm needs to choose a grid, and to leave it for the export."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self.scale: torch.Tensor | None = None
        self.zero_point: torch.Tensor | None = None

    def observe(self, weight: torch.Tensor) -> None:
        self.scale = weight_scales(self._scheme, weight)
        self.zero_point = self.scale.new_zeros(())


def encode_layers(
    scheme: Scheme, weights: Mapping[Layer, torch.Tensor], quantizers: Mapping[Layer, Any], scale_suffix: str
) -> dict[Layer, Values]:
    """Returns each layer's codes and scales, on the grid of its quantizer if an algorithm has chosen one."""
    encoded = {}
    for layer, weight in weights.items():
        chosen = quantizers[layer].scale if quantizers else None
        codes, scales = encode(scheme, weight, weight_scales(scheme, weight) if chosen is None else chosen)
        encoded[layer] = {"weight": codes, scale_suffix: scales}
    return encoded


def layer_config(scheme: Scheme) -> Any:
    """Quark's config for one layer in this scheme."""
    if scheme.per == "group":
        weight = OCP_MXFP8E4M3Spec(ch_axis=-1, is_dynamic=False).to_quantization_spec()
        inputs = OCP_MXFP8E4M3Spec(ch_axis=-1, is_dynamic=True).to_quantization_spec()
    else:
        weight = _in_blocks(scheme, ScaleType.float)
        inputs = _in_fp8(
            is_dynamic=True,
            observer_cls=PerGroupMinMaxObserver,
            qscheme=QSchemeType.per_group,
            ch_axis=-1,
            group_size=scheme.group_size,
            scale_type=ScaleType.float,
        )
    return QLayerConfig(weight=weight, input_tensors=inputs)


def declare_mxfp8_as_blocks(config: dict[str, Any]) -> None:
    """Rewrites each MXFP8 layer of a `quantization_config` in Quark's other spelling: blocks one row high."""
    scheme = catalog.schemes()["mxfp8"]
    as_groups = layer_config(scheme).weight.to_dict()
    overrides = [*config["layer_quant_config"].values(), *config["kv_cache_quant_config"].values()]
    for of_layer in (config["global_quant_config"], *overrides):
        if of_layer["weight"] == as_groups:
            of_layer["weight"] = _in_blocks(scheme, ScaleType.float8_e8m0fnu).to_dict()


def _in_blocks(scheme: Scheme, scale_type: Any) -> Any:
    return _in_fp8(
        is_dynamic=False,
        observer_cls=PerBlock2DMinMaxObserver,
        qscheme=QSchemeType.per_block,
        block_size=[scheme.rows_per_scale, scheme.group_size],
        scale_type=scale_type,
    )
