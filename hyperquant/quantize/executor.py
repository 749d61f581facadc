"""Reads, calibrates, quantizes and writes a model, one block at a time."""

from functools import cache as once
from pathlib import Path

import torch

from hyperquant.core.errors import some
from hyperquant.core.progress import Progress
from hyperquant.formats.shards import Writer
from hyperquant.model.anatomy import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms import dispatch as algorithms
from hyperquant.quantize.algorithms.rotation import Rotation, Values
from hyperquant.quantize.calibration import Calibration
from hyperquant.quantize.journal import Journal
from hyperquant.quantize.quark_adapter import fp8, specs
from hyperquant.quantize.quark_adapter.rounding import attention_scale, round_layers
from hyperquant.quantize.ranges import Ranges
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.reader import read_blocks, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.text.tokens import Sample


@torch.no_grad()
def quantize(
    plan: Plan, batches: list[list[Sample]], devices: Devices, folder: Path, progress: Progress, kind: "type[Executor]"
) -> None:
    blocks = len(plan.anatomy.blocks)
    with progress.stage("Quantizing", blocks + 1) as step:
        journal = Journal(plan, batches, devices.name, folder)
        executor = kind(plan, batches, devices)
        calibration = executor.calibration
        state = journal.recall(devices.first)
        # Work that took its ranges from the cache has no activations to go on from, should the cache be gone.
        start = state["finished"] if state and calibration.is_cached >= state["from_cache"] else 0
        if state and start:
            progress.say(f"Going on from an earlier run, which finished {start} of {blocks} blocks.")
            calibration.restore(state)
        writer = Writer(plan, folder)
        values = read_blocks(plan.source, plan.anatomy, start, ahead=devices.first.type != "cpu")
        for index in range(blocks):
            if index >= start:
                writer.write_shard(index, executor.quantize_block(index, next(values)))
                journal.save(finished=index + 1, from_cache=calibration.is_cached, **calibration.state())
            step()
        writer.write_shard(blocks, executor.quantize_ends())
        writer.finish(executor.quantization_config())
        calibration.share()
    if idle := calibration.idle_experts:
        progress.warn(
            f"No calibration token reached {len(idle)} experts ({some(idle, 2)}). They were rounded to nearest, "
            "with the widest input range of their peers. More samples, or more varied ones, would reach them."
        )


class Executor:
    def __init__(self, plan: Plan, batches: list[list[Sample]], devices: Devices) -> None:
        self.plan = plan
        self.skeleton = Skeleton(plan.source, plan.anatomy, devices.first, plan.request.trust_remote_code)
        self._rotation = Rotation(plan, devices.first) if "rotation" in plan.recipe.algorithm else None
        self.calibration = Calibration(plan, self.skeleton, batches, devices.name)
        ends = read_tensors(plan.source, plan.anatomy.outside)
        self._ends = self._rotation.of_ends(ends) if self._rotation else ends
        self.skeleton.load_ends(self._ends)

    def quantize_block(self, index: int, values: Values) -> Values:
        values = self._rotation.of_block(index, values) if self._rotation else values
        self.skeleton.load_block(index, values)
        self.calibration.run_reference(index)
        rounded = self.round(index)
        tensors = self._unquantized(values, self.plan.anatomy.layers_in(index), rounded) | rounded
        self.skeleton.drop_block(index)
        return tensors

    def quantize_ends(self) -> Values:
        return self._ends | (self.round(None) if self.plan.anatomy.head in self.plan.selection.schemes else {})

    def round(self, block: int | None) -> Values:
        chosen = self.plan.selection.schemes
        schemes = {layer: chosen[layer] for layer in self.plan.anatomy.layers_in(block) if layer in chosen}
        calibrate = once(lambda: self.calibration.run(block, schemes))
        direct = {x: name for x, name in schemes.items() if fp8.can_round(self.skeleton, x, name)}
        direct = {} if self.plan.learning_algorithms else direct
        others = {layer: name for layer, name in schemes.items() if layer not in direct}
        rounded = round_layers(self.skeleton, block, others, calibrate) if others else {}
        rounded |= fp8.round_to_fp8(self.skeleton, direct, calibrate()) if direct else {}
        return rounded | self._attention_scales(calibrate())

    def quantization_config(self) -> dict[str, object]:
        rotation = [self._rotation.quark_config()] if self._rotation else []
        learning = [algorithms.declared_config(name) for name in self.plan.learning_algorithms]
        return specs.quantization_config(self.plan, rotation + learning)

    def _unquantized(self, values: Values, layers: list[Layer], rounded: Values) -> Values:
        """The source's own bytes, except where an algorithm has moved a factor into a norm or a bias."""
        tensors = {name: value for name, value in values.items() if name not in rounded}
        for name, value in tensors.items() if self.plan.learning_algorithms else ():
            now = self.skeleton.value(name)
            if now is not None and not torch.equal(now, value.to(now)):
                tensors[name] = now.to(value)
        experts = [layer for layer in layers if layer.part]
        if not self._rotation and not any(f"{layer.name}.weight" in rounded for layer in experts):
            for layer in experts:
                del tensors[f"{layer.name}.weight"]
            tensors |= read_tensors(self.plan.source, {layer.tensor for layer in experts})
        return tensors

    def _attention_scales(self, ranges: Ranges) -> Values:
        selection, scales = self.plan.selection, {}
        cached = [layer for layer in ranges.outputs if layer in selection.kv_layers]
        for layer in cached:
            # Some attention kernels take one scale for both keys and values.
            seen = torch.cat([ranges.outputs[other] for other in cached if other.parent == layer.parent])
            scales[f"{layer.name}.output_scale"] = attention_scale(seen, self.plan.recipe.min_kv_scale)
        for layer, seen in ranges.outputs.items():
            if layer in selection.q_layers:
                scales[f"{layer.name}.output_scale"] = attention_scale(seen)
                # The first token attends to itself alone, so probabilities always reach 1.
                scales[f"{layer.parent}.prob_output_scale"] = attention_scale(seen.new_tensor([0, 1]))
        return scales
