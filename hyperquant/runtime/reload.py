"""Turns an export, or its source, into a model that computes what an engine would."""

import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from quark.torch.quantization.config.config import QLayerConfig
from quark.torch.quantization.model_transformation import prepare_for_attention_quant
from torch import nn
from transformers import GenerationConfig

from hyperquant.core import cache
from hyperquant.formats.quark.declaration import Declaration, scheme_of
from hyperquant.model.anatomy import Anatomy, Layer
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.reader import read_by_layer
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.schemes.dequantize import dequantize
from hyperquant.text.tokens import Sample


class Reloaded:
    """Weights are decoded once, as they are loaded; Quark's quantizers round the activations as they pass.

    Neither transformers' loader nor Quark's can do this for us: both lose experts under the names that
    engines read, and both need the whole model in memory.
    """

    def __init__(
        self, checkpoint: Checkpoint, source: Checkpoint, anatomy: Anatomy, device: torch.device, trust: bool
    ) -> None:
        self._checkpoint, self._anatomy = checkpoint, anatomy
        config = checkpoint.config.get("quantization_config")
        self._declared = Declaration(config) if config else None
        # Only the eager implementation ever holds the probabilities.
        attention = "eager" if self._declared and self._declared.quantizes_attention else None
        self._skeleton = Skeleton(source, anatomy, device, trust, attention)
        prefixes = {re.sub(r"(?<=\d\.).*", "", names[0]): index for index, names in enumerate(anatomy.blocks)}
        self._names: dict[int | None, list[str]] = {index: [] for index in (None, *prefixes.values())}
        for name in checkpoint.tensors:
            self._names[prefixes.get(re.sub(r"(?<=\d\.).*", "", name))].append(name)

    @torch.no_grad()
    def logits(self, samples: list[Sample], step: Callable[[], None], cache_key: Any = None) -> Iterator[torch.Tensor]:
        """Each sample's logits, holding one block at a time. `step` is called after each block.

        With a key, the last block's outputs are cached, which are far smaller than the logits.
        """
        stream = Stream(self._skeleton, [[sample] for sample in samples])
        self._load(None, self._skeleton.device)

        def run_blocks() -> list[Any]:
            for index in range(len(self._anatomy.blocks)):
                self._load(index, self._skeleton.device)
                stream.advance(index)
                self._skeleton.drop_block(index)
                step()
            return stream.outputs

        if cache_key is None:
            run_blocks()
        else:
            path = cache.cached_file("outputs", cache_key, lambda file: torch.save(run_blocks(), file))
            stream.outputs = torch.load(path, self._skeleton.device, weights_only=True)
        for logits in stream.logits():
            yield logits[0]

    def whole(self, devices: Devices) -> Any:
        """The model with all of its blocks, spread over the devices, for generating text."""
        self._load(None, self._skeleton.device)
        for index, block in enumerate(self._skeleton.blocks):
            device = devices.all[index * len(devices.all) // len(self._skeleton.blocks)]
            self._load(index, device)
            if device != self._skeleton.device:
                add_hook_to_module(block, AlignDevicesHook(device, io_same_device=True, skip_keys=["past_key_values"]))
        model = self._skeleton.model
        # lm-eval ties the weights again, which would undo a rotated or quantized head.
        model.tie_weights = lambda *_args, **_kwargs: None
        if "generation_config.json" in self._checkpoint.files:
            model.generation_config = GenerationConfig.from_pretrained(self._checkpoint.path("."))
        return model

    def _load(self, block: int | None, device: torch.device) -> None:
        layers = self._anatomy.layers_in(block)
        values = read_by_layer(self._checkpoint, self._names[block], layers)
        for layer in layers if self._declared else ():
            self.decode(layer, values, device)
        if block is None:
            self._skeleton.load_ends(values)
        else:
            self._skeleton.load_block(block, values, device)

    def decode(self, layer: Layer, values: dict[str, torch.Tensor], device: torch.device) -> None:
        assert self._declared is not None
        stored = {suffix: values[name] for suffix in _SUFFIXES if (name := f"{layer.name}.{suffix}") in values}
        if "weight_scale" in stored:
            config = self._declared.layer_config(layer.name)
            scheme = scheme_of(config)
            assert scheme is not None
            values[f"{layer.name}.weight"] = dequantize(scheme, stored).to(self._skeleton.dtype)
            if spec := QLayerConfig.from_dict(config).input_tensors:
                round_input = _rounding(spec, stored.get("input_scale", stored.get("input_scale_2")), device)
                self._skeleton.module(layer).register_forward_pre_hook(
                    lambda _, args: (round_input(args[0]), *args[1:])
                )
        if "output_scale" in stored:
            round_output = _rounding(specs.attention_spec(), stored["output_scale"], device)
            self._skeleton.attention_operand(layer).register_forward_hook(lambda _, _args, out: round_output(out))
            if (scale := values.pop(f"{layer.parent}.prob_output_scale", None)) is not None:
                self._round_probabilities(layer, scale, device)

    def _round_probabilities(self, layer: Layer, scale: torch.Tensor, device: torch.device) -> None:
        assert layer.block is not None
        holder: Any = nn.ModuleList([self._skeleton.blocks[layer.block]])
        holder.config = self._skeleton.model.config
        config = SimpleNamespace(softmax_quant_spec=specs.attention_spec())
        prepare_for_attention_quant(holder, config, lambda spec: _quantizer(spec, scale, device))


_SUFFIXES = (
    "weight",
    "weight_scale",
    "weight_scale_2",
    "weight_zero_point",
    "input_scale",
    "input_scale_2",
    "output_scale",
)


def _quantizer(spec: Any, scale: torch.Tensor | None, device: torch.device) -> Any:
    quantizer = get_real_quantizer(
        spec, None, reorder=True, real_quantized=False, float_dtype=torch.float32, device=device
    )
    if scale is not None:
        static = quantizer[-1] if isinstance(spec, list) else quantizer
        static.scale = scale.to(device, copy=True)
        if hasattr(static, "zero_point"):
            static.zero_point.zero_()
    return quantizer


def _rounding(spec: Any, scale: torch.Tensor | None, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    quantizer = _quantizer(spec, scale, device)

    def round_tokens(values: torch.Tensor) -> torch.Tensor:
        # Quark's "per token" is axis 1, which is the tokens only for a batch of one: for an expert it is the channels.
        rounded: torch.Tensor = quantizer(values.reshape(1, -1, values.shape[-1]))
        return rounded.to(values.dtype).view(values.shape)

    return round_tokens
