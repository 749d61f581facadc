"""Reads, calibrates and quantizes a model, one block at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import torch

from hyperquant.config import catalog
from hyperquant.core.errors import some
from hyperquant.model.layer import Layer
from hyperquant.planning import online_rotation
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms import load_algorithm
from hyperquant.quantize.calibration import Calibration
from hyperquant.quantize.gradients import OutputGradients
from hyperquant.quantize.journal import Journal
from hyperquant.quantize.quantized import QuantizedBlock, QuantizedLayer
from hyperquant.quantize.quark_adapter import fp8, fp8_groups
from hyperquant.quantize.quark_adapter.rounding import attention_scale, round_layers
from hyperquant.quantize.ranges import Ranges
from hyperquant.quantize.routing import LEAST_TOKENS
from hyperquant.quantize.shares import owners_of
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.reader import Values, read_block, read_blocks, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.schemes import hadamard
from hyperquant.schemes.storage import INPUT_ROTATION
from hyperquant.text.tokens import Sample

RoundWeights = Callable[[torch.Tensor], Values]
"""For a format whose schemes Quark lacks: a layer's matrix in, its tensors out, by the end of their names."""


class Executor:
    """Quantizes the plan's source, calibrated on `batches`.

    `folder` is where the caller writes the blocks. If a stopped job left some there, this one goes on after them.
    Where workers share the job, each has an executor, and only the first one's blocks hold the quantized layers.
    """

    def __init__(
        self,
        plan: Plan,
        batches: list[list[Sample]],
        context: JobContext,
        folder: Path,
        round_weights: RoundWeights | None = None,
    ) -> None:
        devices = context.devices
        self._plan = plan
        self._context = context
        self._workers = context.workers
        self._folder = folder
        self._round_weights = round_weights
        self.skeleton = Skeleton.of(plan, devices.first)
        self.algorithms = [load_algorithm(name)(plan, devices.first) for name in plan.recipe.algorithm]
        gradients = None
        if plan.needs_gradients:
            gradients = OutputGradients(plan, batches, context)
        self._calibration = Calibration(plan, self.skeleton, self.algorithms, batches, context, gradients)

        self._ends = read_tensors(plan.source, plan.anatomy.outside)
        for algorithm in self.algorithms:
            self._ends = algorithm.transform_ends(self._ends)
        self.skeleton.load_ends(self._ends)

        self._journal = Journal(plan, batches, devices.name, folder)
        self.first_block = 0
        state = self._workers.from_first(partial(self._journal.recall, devices.first, context.progress))
        if state and self._calibration.restore(state):
            self.first_block = state["finished"]
        elif self._workers.is_first:
            self._journal.forget()
        if gradients:
            gradients.measure(self.first_block, self._ends, self._read_transformed)

    # With torch.no_grad() on it, this generator would keep each block in memory until the next is done.
    def blocks(self) -> Iterator[QuantizedBlock]:
        """Yields each block from `first_block` on. A block counts as finished once the next is asked for."""
        plan = self._plan
        on_a_gpu = self.skeleton.device.type != "cpu"
        sources = read_blocks(plan.source, plan.anatomy, self.first_block, ahead=on_a_gpu)
        for index in range(self.first_block, len(plan.anatomy.blocks)):
            yield self._quantize_block(index, next(sources))
            state = self._calibration.state()
            if self._workers.is_first:
                self._journal.save(self._folder.glob("[!.]*"), finished=index + 1, **state)
        yield self._quantize_ends()
        self._calibration.store_ranges()
        self._context.peak.note(self._calibration.largest_activation)

    def report(self) -> None:
        """Warns of what the calibration text has missed."""
        idle = self._calibration.idle_experts
        if idle:
            self._context.progress.warn(
                f"No calibration token reached {len(idle)} experts ({some(idle, 2)}). They were rounded to nearest, "
                "with the widest input range of their peers. More samples, or more varied ones, would reach them."
            )
        rare = [expert for expert in self._calibration.rare_experts if expert not in idle]
        if rare:
            self._context.progress.warn(
                f"{len(rare)} experts ({some(rare, 2)}) saw fewer than {LEAST_TOKENS} calibration tokens, too few to "
                "learn from, so they were rounded to nearest. Raise recipe.calibration.samples, or vary the text."
            )

    def _read_transformed(self, index: int) -> Values:
        return self._transformed(index, read_block(self._plan.source, self._plan.anatomy, index))

    def _transformed(self, index: int, values: Values) -> Values:
        for algorithm in self.algorithms:
            values = algorithm.transform_block(index, values)
        return values

    @torch.no_grad()
    def _quantize_block(self, index: int, values: Values) -> QuantizedBlock:
        values = self._transformed(index, values)
        self.skeleton.load_block(index, values)
        self._calibration.run_unquantized(index)
        layers, attention_scales = self._round(index)
        unquantized = {}
        if self._workers.is_first:
            unquantized = self._unquantized(index, values, layers)
        self.skeleton.drop_block(index)
        return QuantizedBlock(index, layers, attention_scales, unquantized)

    @torch.no_grad()
    def _quantize_ends(self) -> QuantizedBlock:
        layers: list[QuantizedLayer] = []
        if self._plan.anatomy.head in self._plan.selection.schemes:
            layers, _ = self._round(None)
        return QuantizedBlock(len(self._plan.anatomy.blocks), layers, {}, _without(self._ends, layers))

    def _round(self, block: int | None) -> tuple[list[QuantizedLayer], Values]:
        """The block's quantized layers, and its scales for attention. None stands for the head."""
        chosen = self._plan.selection.schemes
        schemes = {layer: chosen[layer] for layer in self._plan.anatomy.layers_in(block) if layer in chosen}
        owners = owners_of(schemes, self._workers)
        mine = {layer: scheme for layer, scheme in schemes.items() if owners[layer] == self._workers.rank}
        if self._round_weights:
            return self._gathered(self._round_with(self._round_weights, mine)), {}

        in_fp8_groups = {}
        in_one_step = {}
        by_quark = {}
        for layer, scheme in mine.items():
            if catalog.schemes()[scheme].has_fp8_groups:
                in_fp8_groups[layer] = scheme
            elif fp8.can_round(self.skeleton, layer, scheme) and not self._plan.learns_from_text:
                in_one_step[layer] = scheme
            else:
                by_quark[layer] = scheme
        # The algorithms need Quark's layers in place, so Quark decides when the block is calibrated. It happens once.
        calibrate = cache(partial(self._calibration.run, block, schemes))
        fp8_groups.add_quantizers(self.skeleton, in_fp8_groups)
        layers = []
        if by_quark:
            layers += round_layers(self.skeleton, block, by_quark, calibrate)
        if in_one_step:
            layers += fp8.round_to_fp8(self.skeleton, in_one_step, calibrate())
        ranges = calibrate()
        layers += fp8_groups.round_layers(self.skeleton, in_fp8_groups, catalog.engine(self._plan.request.engine))
        for quantized in layers:
            if quantized.layer in self._plan.rotated_inputs:
                quantized.tensors[INPUT_ROTATION] = hadamard.sylvester(online_rotation.SIZE)
        return self._gathered(layers), self._attention_scales(ranges)

    def _gathered(self, mine: list[QuantizedLayer]) -> list[QuantizedLayer]:
        layers = []
        for theirs in self._workers.to_first(mine):
            layers += theirs
        return layers

    def _round_with(self, round_weights: RoundWeights, schemes: Mapping[Layer, str]) -> list[QuantizedLayer]:
        layers = []
        for layer, scheme in schemes.items():
            layers.append(QuantizedLayer(layer, scheme, round_weights(self.skeleton.module(layer).weight.data)))
        return layers

    def _unquantized(self, index: int, values: Values, quantized: list[QuantizedLayer]) -> Values:
        """The source's own bytes, except where an algorithm has moved a factor into a norm or a bias."""
        tensors = _without(values, quantized)
        if self._plan.learns_from_text:
            for name, value in tensors.items():
                now = self.skeleton.value(name)
                if now is not None and not torch.equal(now, value.to(now)):
                    tensors[name] = now.to(value)

        # Experts that nothing has touched go back into the tensors in which the source stacks them.
        stacked = [layer for layer in self._plan.anatomy.layers_in(index) if layer.is_stacked]
        if not self._plan.rotates and not any(each.layer.is_stacked for each in quantized):
            stacks = set()
            for layer in stacked:
                del tensors[layer.weight_name]
                stacks.add(layer.tensor)
                if layer.stacked_bias:
                    del tensors[layer.bias_name]
                    stacks.add(layer.stacked_bias)
            tensors.update(read_tensors(self._plan.source, stacks))
        return tensors

    def _attention_scales(self, ranges: Ranges) -> Values:
        selection = self._plan.selection
        scales = {}
        cached = [layer for layer in ranges.outputs if layer in selection.kv_layers]
        for layer in cached:
            # Some attention kernels take one scale for both keys and values.
            seen = torch.cat([ranges.outputs[other] for other in cached if other.parent == layer.parent])
            scales[f"{layer.name}.output_scale"] = attention_scale(seen, self._plan.recipe.min_kv_scale)
        for layer, seen in ranges.outputs.items():
            if layer in selection.q_layers:
                scales[f"{layer.name}.output_scale"] = attention_scale(seen)
                # The first token attends to itself alone, so probabilities always reach 1.
                scales[f"{layer.parent}.prob_output_scale"] = attention_scale(seen.new_tensor([0, 1]))
        return scales


def _without(values: Values, quantized: list[QuantizedLayer]) -> Values:
    rest = dict(values)
    for each in quantized:
        rest.pop(each.layer.weight_name, None)
    return rest
