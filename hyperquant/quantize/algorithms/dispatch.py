"""Runs Quark's algorithms on one block, with configs derived from the block's own layers."""

from collections.abc import Mapping
from functools import cache as once
from typing import Any

import torch
from quark.torch.algorithm.awq.smooth import SmoothQuantProcessor
from quark.torch.quantization.config import config as quark
from torch import nn

from hyperquant.config import catalog
from hyperquant.model.anatomy import Layer
from hyperquant.planning.algorithms import ERROR_FEEDBACK, SMOOTHING
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.balance import apply_balance
from hyperquant.quantize.algorithms.gptq import DAMPING, apply_gptq
from hyperquant.quantize.moments import observe_moments
from hyperquant.quantize.quark_adapter import processors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream

_ALGORITHMS: dict[str, tuple[Any, Any]] = {
    "smoothquant": (quark.SmoothQuantConfig, SmoothQuantProcessor),
    "autosmoothquant": (quark.AutoSmoothQuantConfig, processors.AutoSmoothQuant),
    "awq": (quark.AWQConfig, processors.Awq),
    "balance": (quark.SmoothQuantConfig, None),
    "gptq": (quark.GPTQConfig, None),
    "gptaq": (quark.GPTAQConfig, processors.Gptaq),
    "qronos": (quark.QronosConfig, processors.Qronos),
}
# These correct the error of earlier blocks too, so they need the unquantized model's activations.
NEED_REFERENCE = ("gptaq", "qronos")


def declared_config(name: str) -> Any:
    """The algorithm as the export's config records it."""
    layers: dict[str, list[Any]] = {"scaling_layers": []} if name in SMOOTHING else {"inside_layer_modules": []}
    # Quark's default of 1 moves all of the difficulty into the weights; 0.5 is SmoothQuant's own.
    settings = {"smoothquant": {"alpha": 0.5}, "balance": {"alpha": 0.5}, "gptq": {"damp_percent": DAMPING}}
    return _ALGORITHMS[name][0](model_decoder_layers="layers", **layers, **settings.get(name, {}))


def apply_algorithms(plan: Plan, skeleton: Skeleton, index: int, stream: Stream, reference: list[torch.Tensor]) -> None:
    schemes = plan.selection.schemes
    layers = plan.anatomy.layers_in(index)
    paths = {layer: skeleton.path_in_block(layer) for layer in layers if layer in schemes and layer.role != "router"}
    linears = {skeleton.module(layer): catalog.schemes()[schemes[layer]] for layer in paths}
    names = plan.learning_algorithms
    moments = once(lambda: observe_moments(linears, lambda: stream.rehearse(index), whole="gptq" in names))
    for name in names:
        if name == "balance":
            groups = scaling_groups(plan, layers, paths)
            apply_balance(skeleton.blocks[index], groups, moments(), skeleton.model.config.get_text_config())
            continue
        if name == "gptq":
            apply_gptq(linears, moments(), clip="clip" in plan.recipe.algorithm)
            continue
        view, config = _OneBlockModel(skeleton, index, stream), declared_config(name)
        if name in SMOOTHING:
            config.scaling_layers = scaling_groups(plan, layers, paths)
        else:
            config.inside_layer_modules = _in_running_order(paths)
        kind = processors.AwqScalesAlone if name == "awq" and names[-1] in ERROR_FEEDBACK else _ALGORITHMS[name][1]
        processor = kind(view, config, view.inputs)
        processor.reference_inputs = reference
        processor.apply()
        # Some processors leave the block on the CPU.
        skeleton.blocks[index].to(skeleton.device)


def hidden_states(stream: Stream, index: int) -> list[torch.Tensor]:
    return [args[0] if args else kwargs["hidden_states"] for args, kwargs in stream.calls(index)]


def _in_running_order(paths: Mapping[Layer, str]) -> list[str]:
    """One pattern for each kind of layer, which covers it in all experts."""

    def stage(layer: Layer) -> tuple[bool, bool]:
        return not any(word in layer.parent for word in ("attn", "attention", "mamba", "mixer")), layer.writes_residual

    return list(
        dict.fromkeys(
            f".{paths[layer].rpartition('.')[2]}" if "." in paths[layer] else paths[layer]
            for layer in sorted(paths, key=stage)
        )
    )


def scaling_groups(
    plan: Plan, layers: list[Layer], paths: Mapping[Layer, str], any_scheme: bool = False
) -> list[dict[str, Any]]:
    """Each group is a module and all the layers that read its output.

    A group with an excluded layer is left out, so that what is excluded stays as it is. That covers the
    norm before a mixture of experts, which the router reads.
    """
    family = catalog.family_of(plan.source.setting("model_type"))
    assert family is not None
    mixer = [layer for layer in layers if layer.in_mixer]
    groups = []
    for norm, members in (
        (family.mixer_norm, mixer),
        (family.mlp_norm, [x for x in layers if x not in mixer]),
    ):
        readers = [layer for layer in members if not layer.writes_residual]
        alike = len({(layer.parent, any_scheme or plan.selection.schemes.get(layer)) for layer in readers}) == 1
        if alike and all(layer in paths for layer in readers):
            names = [paths[layer] for layer in readers]
            groups.append(
                {
                    "prev_op": norm,
                    "layers": names,
                    "inp": names[0],
                    "module2inspect": names[0].rpartition(".")[0],
                }
            )
    chosen = set(paths.values())
    for path in paths.values():
        parent, _, leaf = path.rpartition(".")
        feeders = {"o_proj": ("v_proj",), "down_proj": ("up_proj", "gate_up_proj")}.get(leaf, ())
        groups += [
            {"prev_op": f"{parent}.{x}", "layers": [path], "inp": path} for x in feeders if f"{parent}.{x}" in chosen
        ]
    return groups


class _OneBlockModel(nn.Module):
    """What Quark's processors take for the model. Its input is the block's hidden states."""

    def __init__(self, skeleton: Skeleton, index: int, stream: Stream) -> None:
        super().__init__()
        self.layers = nn.ModuleList([skeleton.blocks[index]])
        self.config, self.device = skeleton.model.config.get_text_config(), skeleton.device
        self.inputs = hidden_states(stream, index)
        # The processors keep one set of masks and positions for all batches: one sample's, which broadcast.
        self._args, self._kwargs = stream.call_for_one_sample(index)
        self._kwargs.pop("hidden_states", None)

    def forward(self, hidden: torch.Tensor, use_cache: bool = False) -> Any:
        return self.layers[0](hidden, *self._args[1:], **self._kwargs)
