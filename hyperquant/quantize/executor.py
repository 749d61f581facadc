"""Calibrates and quantizes a model, a piece or a whole block at a time."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.core.errors import some
from hyperquant.model.layer import Layer
from hyperquant.model.names import norm_tensor
from hyperquant.model.pieces import Piece
from hyperquant.model.storage import INPUT_ROTATION
from hyperquant.planning import online_rotation
from hyperquant.planning.plan import Plan
from hyperquant.planning.released import copied_layers
from hyperquant.quantize.algorithms import load_algorithm
from hyperquant.quantize.calibration import LEAST_TOKENS, Calibration, Ranges
from hyperquant.quantize.gradients import OutputGradients
from hyperquant.quantize.quantized import QuantizedLayer, QuantizedPiece
from hyperquant.quantize.quark_adapter import rounding
from hyperquant.quantize.released import copy_layers
from hyperquant.quantize.shares import owners_of
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reader import Values, by_layer, read_block
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes import hadamard
from hyperquant.text.tokens import Sample

RoundWeights = Callable[[torch.Tensor], Values]
"""For a format whose schemes Quark lacks: a layer's matrix in, its tensors out, by the end of their names."""
Quantizers = dict[Layer, Any]


class Executor:
    """Quantizes the plan's source, calibrated on `batches`. It is given the source's pieces in turn.

    Where workers share the job, each has an executor, and only the first one's results hold the quantized layers.
    """

    def __init__(
        self, plan: Plan, batches: list[list[Sample]], context: JobContext, round_weights: RoundWeights | None = None
    ) -> None:
        device = context.devices.first
        self._plan = plan
        self._context = context
        self._workers = context.workers
        self._round_weights = round_weights
        self._outside: Values = {}
        self._copied = copied_layers(plan)
        self.skeleton = Skeleton.of(plan, device)
        self.algorithms = [load_algorithm(name)(plan, device) for name in plan.recipe.algorithm]
        self._gradients = OutputGradients(plan, batches, context) if plan.needs_gradients else None
        self.calibration = Calibration(plan, self.skeleton, self.algorithms, batches, context, self._gradients)

    def start(self, outside: Values, first_block: int) -> Values:
        """For a job that takes whole blocks, loads the embedding and the head. Returns them as they are transformed."""
        for algorithm in self.algorithms:
            outside = algorithm.transform_outside(outside)
        self._outside = outside
        self.skeleton.load_outside(outside)
        if self._gradients:
            self._context.check_whole_source()
            self._gradients.measure(first_block, outside, self._read_transformed)
        return outside

    @torch.no_grad()
    def quantize(self, piece: Piece, source: Values) -> QuantizedPiece:
        """Returns what the export holds for a piece, given the `source`'s tensors, which stay as they are."""
        block = piece.block
        chosen = self._plan.selection.schemes
        schemes = {layer: chosen[layer] for layer in piece.layers if layer in chosen and layer not in self._copied}
        copied = {layer: self._copied[layer] for layer in piece.layers if layer in self._copied}
        owners = owners_of(schemes, self._workers)
        mine = {layer: scheme for layer, scheme in schemes.items() if owners[layer] == self._workers.rank}
        values = by_layer(source, piece.layers)
        if block is not None:
            values = self._transformed(block, values)
        elif self._outside.keys() >= source.keys():
            values = by_layer(self._outside, piece.layers)

        if self._round_weights:
            ranges, weights = Ranges({}, {}), self._weights(mine, values)
            layers = [QuantizedLayer(layer, name, self._round_weights(weights[layer])) for layer, name in mine.items()]
        elif block is None or not self.calibration.runs_blocks:
            # No text runs through the draft head, whose layers are rounded to nearest.
            ranges = self.calibration.run(block, {layer: it for layer, it in schemes.items() if not layer.in_draft})
            layers = self._round(mine, values, ranges, {})
        else:
            values, ranges, quantizers = self._calibrate(block, values, schemes)
            layers = self._round(mine, values, ranges, quantizers)
            self.skeleton.drop_block(block)
        layers = list(chain.from_iterable(self._workers.to_first(layers)))
        if copied and self._workers.is_first:
            layers += copy_layers(
                self._plan.source, copied, catalog.engine(self._plan.request.engine), self.skeleton.device
            )
        unquantized = self._unquantized(piece, source, values, schemes | copied)
        return QuantizedPiece(layers, self._attention_scales(ranges), unquantized)

    def finish(self) -> None:
        """Keeps what later jobs can use, once all pieces are done."""
        self.calibration.store_ranges()
        self._context.peak.note(self.calibration.largest_activation)

    def report(self) -> None:
        """Warns of what the calibration text has missed."""
        idle = list(dict.fromkeys(self.calibration.idle_experts))
        if idle:
            self._context.progress.warn(
                f"No calibration token reached {_experts(idle)}. Such an expert is rounded to nearest, with the widest "
                "input range of its peers. More samples, or more varied ones, would reach it."
            )
        rare = [expert for expert in self.calibration.rare_experts if expert not in idle]
        if rare:
            self._context.progress.warn(
                f"{_experts(rare)} saw fewer than {LEAST_TOKENS} calibration tokens, too few to learn from. Such an "
                "expert is rounded to nearest. Raise recipe.calibration.samples, or vary the text."
            )

    def _read_transformed(self, index: int) -> Values:
        return self._transformed(index, read_block(self._plan.source, self._plan.anatomy, index, self.skeleton.device))

    def _transformed(self, index: int, values: Values) -> Values:
        for algorithm in self.algorithms:
            values = algorithm.transform_block(index, values)
        return values

    def _calibrate(self, block: int, values: Values, schemes: dict[Layer, str]) -> tuple[Values, Ranges, Quantizers]:
        """Runs the algorithms and the text on a block. Returns its tensors as they then are, its ranges and grids."""
        skeleton = self.skeleton
        if not self._plan.changes_loaded_blocks:
            skeleton.load_block(block, values)
            return values, self.calibration.run(block, schemes), {}

        # Algorithms change weights in place, and the export is later compared with the source's.
        skeleton.load_block(block, {name: value.clone() for name, value in values.items()})
        self.calibration.run_unquantized(block)
        rounding.add_quantizers(skeleton, schemes, any(each.rounds_with_quark for each in self._plan.algorithms))
        ranges = self.calibration.run(block, schemes)

        changed = {layer.weight_name: skeleton.module(layer).weight.data for layer in schemes}
        for name in values.keys() - changed.keys():
            # What no factor has moved into keeps the source's own bytes and type.
            now = skeleton.value(name)
            if now is not None and not torch.equal(now, values[name].to(now)):
                changed[name] = now.to(values[name])
        for layer in self._plan.anatomy.layers_in(block):
            if layer.role == "router" and layer not in schemes and layer.tensor in changed:
                changed[layer.tensor] = self._rescaled_router(layer, values, values | changed)
        return values | changed, ranges, {layer: rounding.take_quantizer(skeleton.module(layer)) for layer in schemes}

    def _rescaled_router(self, router: Layer, before: Values, after: Values) -> torch.Tensor:
        """The source's router times what its norm lost. The loaded one may have fewer bits, which would reroute."""
        family = self._plan.anatomy.family
        assert family is not None
        norm = norm_tensor(router.name, router.function.norm)
        old_gains, gains = (values[norm].float() + family.norm_offset for values in (before, after))
        weight = before[router.tensor]
        return (weight.float() * torch.where(gains == 0, 1, old_gains / gains).to(weight.device)).to(weight.dtype)

    def _weights(self, layers: Iterable[Layer], values: Values) -> dict[Layer, torch.Tensor]:
        weights = {}
        for layer in layers:
            # A tied head has the embedding's tensor.
            weight = values[layer.weight_name if layer.weight_name in values else layer.tensor]
            weights[layer] = self.skeleton.as_loaded(layer.weight_name, weight, self.skeleton.device)
        return weights

    def _round(
        self, schemes: dict[Layer, str], values: Values, ranges: Ranges, quantizers: Quantizers
    ) -> list[QuantizedLayer]:
        rounding.widen_for_all_experts(ranges.inputs, schemes, self.skeleton.path)
        engine = catalog.engine(self._plan.request.engine)
        layers = rounding.round_layers(schemes, self._weights(schemes, values), ranges.inputs, engine, quantizers)
        for quantized in layers:
            if quantized.layer in self._plan.rotated_inputs:
                quantized.tensors[INPUT_ROTATION] = hadamard.sylvester(online_rotation.SIZE)
        return layers

    def _unquantized(self, piece: Piece, source: Values, values: Values, schemes: dict[Layer, str]) -> Values:
        quantized = {layer.weight_name for layer in schemes}
        tensors = {name: value for name, value in values.items() if name not in quantized}
        # Experts that nothing has touched go back into the tensors in which the source stacks them.
        is_rotated = self._plan.rotates and piece.block is not None
        split = {layer.fused_group for layer in schemes if layer.is_stacked}
        for layer in piece.layers:
            if layer.is_stacked and not is_rotated and layer.fused_group not in split:
                del tensors[layer.weight_name]
                tensors[layer.tensor] = source[layer.tensor]
                if layer.stacked_bias:
                    del tensors[layer.bias_name]
                    tensors[layer.stacked_bias] = source[layer.stacked_bias]
        return tensors

    def _attention_scales(self, ranges: Ranges) -> Values:
        selection = self._plan.selection
        scales = {}
        cached = [layer for layer in ranges.outputs if layer in selection.kv_layers]
        for layer in cached:
            # Some attention kernels take one scale for both keys and values.
            seen = torch.cat([ranges.outputs[other] for other in cached if other.parent == layer.parent])
            scales[f"{layer.name}.output_scale"] = rounding.attention_scale(seen, self._plan.recipe.min_kv_scale)
        for layer, seen in ranges.outputs.items():
            if layer in selection.q_layers:
                scales[f"{layer.name}.output_scale"] = rounding.attention_scale(seen)
                # The first token attends to itself alone, so probabilities always reach 1.
                scales[f"{layer.parent}.prob_output_scale"] = rounding.attention_scale(seen.new_tensor([0, 1]))
        return scales


def _experts(names: list[str]) -> str:
    return f"{len(names)} expert{'s' * (len(names) > 1)} ({some(names, 2)})"
