"""Runs Quark's algorithm processors on one block, and mends the steps of theirs that are unsound or too slow."""

import math
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from quark.torch.algorithm.awq.auto_smooth import AutoSmoothQuantProcessor
from quark.torch.algorithm.awq.awq import AwqProcessor
from quark.torch.algorithm.awq.smooth import SmoothQuantProcessor
from quark.torch.algorithm.awq.utils import align_attention_mask_with_input
from quark.torch.algorithm.gptaq.gptaq import GptaqProcessor
from quark.torch.algorithm.qronos.qronos import QronosProcessor
from quark.torch.algorithm.utils.module import resolve_per_layer_kwargs
from quark.torch.algorithm.utils.utils import is_attention_module
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from torch import nn

from hyperquant.core.errors import Problem, RunError
from hyperquant.core.process import replaced
from hyperquant.model.layer import Layer
from hyperquant.model.scaling import ScalingGroup, fed_rows
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.quark_adapter import specs, transforms
from hyperquant.quantize.quark_adapter.rounding import under_its_scale
from hyperquant.runtime.joined import SideBySide
from hyperquant.runtime.stream import hidden_of

SmoothQuant = SmoothQuantProcessor
_STAND_INS = "stand_ins"
_POWERS_TRIED = 20


def smooth(processor: Any, config: Any, block: Block) -> None:
    """Runs one of the smoothing processors in this file on each of the block's scaling groups."""
    config.scaling_layers = []
    stand_ins = nn.ModuleList()
    unusual_feeders = {}
    for group in block.scaling_groups:
        readers = [block.skeleton.path_in_block(layer) for layer in group.readers]
        entry = {"layers": readers, "inp": readers[0]}
        if isinstance(group.feeder, Layer):
            entry["prev_op"] = block.skeleton.path_in_block(group.feeder)
            if group.readers[0].function.feed != "last_rows" or group.feeder.projection == "qkv":
                feeder = block.skeleton.module(group.feeder)
                unusual_feeders[feeder] = fed_rows(group.feeder, group.readers[0], block.config)
        else:
            entry["prev_op"] = block.skeleton.norm_in_block(group.readers[0])
            entry["module2inspect"] = readers[0].rpartition(".")[0]
            if not _is_judged_by_its_parent(group, readers):
                entry["module2inspect"] = f"{_STAND_INS}.{len(stand_ins)}"
                stand_ins.append(SideBySide(map(block.skeleton.module, group.readers)))
        config.scaling_layers.append(entry)
    block.module.add_module(_STAND_INS, stand_ins)
    try:
        with transforms.norms_with(block.norm_offset), transforms.feeders_with(unusual_feeders):
            _run(processor, config, block)
    finally:
        delattr(block.module, _STAND_INS)


def _is_judged_by_its_parent(group: ScalingGroup, paths: list[str]) -> bool:
    """Quark judges a norm's factors by the output of one module, which must hold all readers and take their input."""
    is_latent = any(it.projection in ("q_a", "kv_a") or not it.function.reads_residual for it in group.readers)
    return not is_latent and len({path.rpartition(".")[0] for path in paths}) == 1


def feed_errors_forward(processor: Any, config: Any, block: Block) -> None:
    """Runs Gptaq or Qronos on the block's layers, in the order in which the block runs them."""
    # One pattern covers a kind of layer in all experts.
    config.inside_layer_modules = []
    for layer in sorted(block.layers, key=lambda layer: (not layer.in_mixer, layer.writes_residual)):
        _, dot, leaf = block.skeleton.path_in_block(layer).rpartition(".")
        if dot + leaf not in config.inside_layer_modules:
            config.inside_layer_modules.append(dot + leaf)
    _run(processor, config, block)


def _run(processor_class: Any, config: Any, block: Block) -> None:
    model = _OneBlockModel(block)
    processor = processor_class(model, config, model.inputs)
    processor.source_inputs = model.source_inputs
    processor.may_change = block.linears
    with ExitStack() as hooks:
        for module in block.module.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(_with_contiguous_input))
        processor.apply()
    # Some processors leave the block on the CPU.
    block.module.to(block.skeleton.device)


def _with_contiguous_input(_linear: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    """Quark takes a view of each layer's input, which fails for the transposed ones in Mamba 1."""
    return (args[0].contiguous(),)


class _OneBlockModel(nn.Module):
    """What Quark's processors take for the model. Its input is the block's hidden states."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layers = nn.ModuleList([block.module])
        self.config = block.config
        self.device = block.skeleton.device
        self.inputs = block.stream.hidden_states(block.index)
        self.source_inputs = block.source_inputs
        # The processors keep one set of arguments for all batches: one sample's, if those broadcast.
        if block.stream.samples_share_arguments(block.index):
            self._args, self._kwargs = block.stream.call_for_one_sample(block.index)
        else:
            self._args, self._kwargs = block.stream.call_for_all_samples(block.index)
            self.inputs = [torch.cat(self.inputs)]
            if self.source_inputs:
                self.source_inputs = [torch.cat(self.source_inputs)]
        self._kwargs.pop("hidden_states", None)

    def forward(self, hidden: torch.Tensor, use_cache: bool = False) -> Any:
        return self.layers[0](hidden, *self._args[1:], **self._kwargs)


class _ErrorFeedback:
    may_change: Container[Any]
    source_inputs: list[torch.Tensor]

    def _quantize_layer(self, algorithm: Any, layer: Any, group_size: int | None) -> None:
        # Quark zeroes the columns for which it saw no input: all of them, in an expert that got no token.
        if algorithm.nsamples == 0 or layer not in self.may_change:
            return
        # Quark would make FP32 scales, which take twice the room, and which engines round after the fact.
        dtype = layer.weight.dtype
        algorithm.quantizer.observer.register_forward_pre_hook(
            lambda _, args: under_its_scale(layer, args[0].to(dtype))
        )
        # Where there is a GPU, Quark waits for it by the weight's device, which raises if that is the CPU.
        with ExitStack() as patches:
            if layer.weight.is_cpu:
                patches.enter_context(replaced(torch.cuda, synchronize=lambda *_args, **_kwargs: None))
            super()._quantize_layer(algorithm, layer, group_size)  # type: ignore[misc]

    def _collect_statistics(self, block: Any, layers: Any, algorithms: Any, inputs: Any, _: Any, *rest: Any) -> None:
        """Given one block at a time, Quark would take that block's input for the unquantized model's."""
        super()._collect_statistics(block, layers, algorithms, inputs, self.source_inputs, *rest)  # type: ignore[misc]


class Gptaq(_ErrorFeedback, GptaqProcessor):  # type: ignore[misc]
    pass


class Qronos(_ErrorFeedback, QronosProcessor):  # type: ignore[misc]
    pass


class AutoSmoothQuant(AutoSmoothQuantProcessor):  # type: ignore[misc]
    def pseudo_quantize_tensor(
        self, values: torch.Tensor, linear: Any, get_scale_zp: bool = False, is_weight: bool = True
    ) -> Any:
        """Quark's shortcut for MXFP4 is a kernel that exists only for GPUs. This rounds alike on every device."""
        quantizer = linear._weight_quantizer if is_weight else linear._input_quantizer
        if quantizer is not None and quantizer.quant_spec.is_ocp_mxfp4():
            rounding = get_real_quantizer(specs.layer_config("mxfp4").input_tensors, None, device=values.device)
            return rounding(values).to(values.dtype)
        return super().pseudo_quantize_tensor(values, linear, get_scale_zp, is_weight)


class _AwqOnTheDevice(AwqProcessor):  # type: ignore[misc]
    def _compute_best_scale(
        self,
        block: Any,
        inputs: torch.Tensor,
        _weight_sizes: torch.Tensor,
        input_sizes: torch.Tensor,
        judge: Any,
        readers: list[Any],
        expected: torch.Tensor,
        kwargs: dict[str, Any],
    ) -> tuple[torch.Tensor, float]:
        """Quark's search for the power of the inputs' sizes to scale by, without its copies of weights to the host."""
        candidates = {}
        losses = {}
        for power in (step / _POWERS_TRIED for step in range(_POWERS_TRIED)):
            factors = input_sizes.to(inputs.device).flatten().pow(power).clamp(min=1e-4)
            candidates[power] = factors / (factors.max() * factors.min()).sqrt()
            with self._rounded_under(candidates[power], readers):
                loss = self._compute_loss(expected, self._output_of(judge, block, inputs, kwargs), inputs.device)
            if math.isfinite(loss):
                losses[power] = loss
        if not losses:
            message = "AWQ finds no scales with which a block's outputs are finite."
            raise RunError(Problem("recipe.algorithm", message, "Use balance in place of awq."))
        best = min(losses, key=losses.__getitem__)
        return candidates[best].cpu(), best

    @contextmanager
    def _rounded_under(self, factors: torch.Tensor, readers: list[Any]) -> Iterator[None]:
        """A layer has its rounded weights only while it runs, so that all experts do not take memory twice."""
        originals = {linear: linear.weight.data for linear in readers}

        def round_weights(linear: Any, _args: Any) -> None:
            rounded = self.pseudo_quantize_tensor(originals[linear] * factors, linear) / factors
            linear.weight.data = rounded.to(originals[linear].dtype)

        def restore_weights(linear: Any, *_: Any) -> None:
            linear.weight.data = originals[linear]

        with ExitStack() as hooks:
            for linear in readers:
                hooks.enter_context(linear.register_forward_pre_hook(round_weights))
                hooks.enter_context(linear.register_forward_hook(restore_weights))
            yield

    def _output_of(self, judge: Any, block: Any, inputs: torch.Tensor, kwargs: dict[str, Any]) -> Any:
        """Attention needs arguments that only its block can make, so Quark runs the block as far as that."""
        if is_attention_module(judge):
            hidden = torch.cat(self.inps)
            of_block = resolve_per_layer_kwargs(block, self.module_kwargs)
            with self._capture_layer_output(judge) as captured:
                block(hidden, **align_attention_mask_with_input(block, of_block, hidden))
            return hidden_of(captured["output"])
        return hidden_of(judge(inputs, **align_attention_mask_with_input(judge, kwargs, inputs)))


class Awq(_AwqOnTheDevice):
    may_change: Container[Any]

    def _search_best_clip(self, linears: dict[str, Any], inputs: dict[str, Any]) -> Any:
        """Quark would clip every layer that saw a token."""
        allowed = {name: linear for name, linear in linears.items() if linear in self.may_change}
        return super()._search_best_clip(allowed, inputs)

    def _compute_best_clip(self, linear: Any, inputs: torch.Tensor) -> torch.Tensor:
        """Quark's search for each group's clipping point, with the output's error as a quadratic form.

        Quark multiplies every weight by 512 tokens for each candidate. The tokens' Gram matrix gives the
        same error for the cost of one group's width, and covers all of them.
        """
        width = linear._weight_quantizer.group_size or linear.in_features
        tokens = inputs.to(linear.weight.device).reshape(-1, linear.in_features // width, width).float()
        gram = torch.einsum("tgi,tgj->gij", tokens, tokens)
        weight = linear.weight.unflatten(1, (-1, width))
        largest = weight.abs().amax(-1, keepdim=True)
        limits = torch.stack([largest * (1 - step / 20) for step in range(10)])
        errors = []
        for limit in limits:
            moved = (self.pseudo_quantize_tensor(weight.clamp(-limit, limit), linear) - weight).float()
            errors.append((torch.einsum("rgi,gij->rgj", moved, gram) * moved).sum(-1, keepdim=True))
        return limits.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


class AwqScalesAlone(_AwqOnTheDevice):
    """AWQ that neither clips nor rounds."""

    def _search_best_clip(self, *_: Any) -> list[Any]:
        return []

    def _apply_quant(self, *_: Any) -> None:
        pass
