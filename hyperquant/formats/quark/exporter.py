"""Writes, verifies and reloads a Quark checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.core.errors import Problem
from hyperquant.formats.findings import Verification
from hyperquant.formats.quark.as_loaded import misread_layers, unshared_scales
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.declaration import QuarkConfig, scheme_of
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.formats.quark.verify import verify
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.model.layer import Layer
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quark_adapter import activations, specs
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes.dequantize import dequantize
from hyperquant.schemes.storage import INPUT_ROTATION, WEIGHT_SCALES, scale_suffix_in

_SUFFIXES = ("weight", *WEIGHT_SCALES, "weight_scale_2", "weight_zero_point", "input_scale", "input_scale_2")


class QuarkExporter(ShardExporter):
    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        algorithm_configs = []
        for algorithm in executor.algorithms:
            config = algorithm.quark_config()
            if config is not None:
                algorithm_configs.append(config)
        # Quark's importer reads only the first rotation.
        algorithm_configs.sort(key=_is_not_online)
        return specs.quantization_config(self.plan, algorithm_configs)

    def decoder(self, export: Checkpoint) -> Decoder:
        return _QuarkDecoder(QuarkConfig(export.config["quantization_config"]))

    def verify(self, folder: Path) -> Verification:
        export, damage = survey(folder)
        contents = Contents(export, self.plan.source, is_ours=True)
        found = verify(contents, self.context.workers)
        faults = [*damage, *found.faults, *self._departures_from_plan(contents)]
        engine = catalog.engine(self.plan.request.engine)
        if engine.fuses_layers and not faults:
            anatomy = anatomy_of(unpacked(export))
            faults += misread_layers(contents, anatomy, engine)
            faults += unshared_scales(contents, anatomy, engine)
        return Verification(tuple(faults), found.layer_errors)

    def _departures_from_plan(self, contents: Contents) -> Iterator[Problem]:
        planned = {layer.name: catalog.schemes()[name] for layer, name in self.plan.selection.schemes.items()}
        written = {layer.name: layer.scheme for layer in contents.quantized}
        for name in sorted(planned.keys() | written.keys()):
            if planned.get(name) != written.get(name):
                yield Problem(name, "It was not quantized as the recipe asks.", "Please report this.")
        for name in sorted({layer.name for layer in self.plan.rotated_inputs} ^ contents.rotated_inputs):
            yield Problem(name, "Its input is not rotated as the plan says.", "Please report this.")


def _is_not_online(algorithm_config: Any) -> bool:
    return getattr(algorithm_config, "online_config", None) is None


class _QuarkDecoder(Decoder):
    """Weights are decoded once, as they are loaded. Quark's quantizers round the activations as they pass."""

    def __init__(self, declared: QuarkConfig) -> None:
        self._declared = declared
        # Only the eager implementation ever holds the probabilities.
        if declared.quantizes_attention:
            self.attention = "eager"

    def decode(self, skeleton: Skeleton, layer: Layer, values: Values, device: torch.device) -> None:
        stored = {}
        for suffix in _SUFFIXES:
            if f"{layer.name}.{suffix}" in values:
                stored[suffix] = values[f"{layer.name}.{suffix}"]
        if scale_suffix_in(stored):
            config = self._declared.layer_config(layer.name)
            scheme = scheme_of(config)
            assert scheme is not None
            values[layer.weight_name] = dequantize(scheme, stored).to(skeleton.dtype)
            rotation = values.get(f"{layer.name}.{INPUT_ROTATION}")
            if rotation is not None:
                activations.rotate_inputs(skeleton.module(layer), rotation)
            if scheme.has_fp8_groups:
                activations.round_inputs_in_fp8_groups(skeleton.module(layer), scheme)
            else:
                input_scale = stored.get("input_scale", stored.get("input_scale_2"))
                activations.round_inputs(skeleton.module(layer), config, input_scale, device)

        output_scale = values.get(f"{layer.name}.output_scale")
        if output_scale is not None:
            for module in skeleton.attention_operands(layer):
                activations.round_outputs(module, output_scale, device)
            scale = values.pop(f"{layer.parent}.prob_output_scale", None)
            if scale is not None:
                attention = skeleton.model.get_submodule(skeleton.path(layer).rpartition(".")[0])
                activations.round_probabilities(attention, skeleton.model.config, scale, device)
