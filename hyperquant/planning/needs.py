"""Estimates the memory and disk that the job itself needs, on this machine."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from hyperquant.core.errors import Problem
from hyperquant.core.locations import absolute
from hyperquant.core.units import in_bytes
from hyperquant.model.checkpoint import Checkpoint, bits_of
from hyperquant.model.layer import Layer
from hyperquant.planning.formats import missing_tools
from hyperquant.planning.plan import Plan
from hyperquant.text.sources import GENERAL, SELF

_LIBRARIES_BYTES = 700_000_000
_OTHER_FILES_BYTES = 50_000_000
_ROWS_IN_A_BAND = 640
_GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


@dataclass(frozen=True)
class Needs:
    """What a job takes of the machine that runs it."""

    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    problems: tuple[Problem, ...]
    """Why this machine cannot do the job, though another could."""
    forward_passes: int = 0
    backward_passes: int = 0
    """How often the calibration text goes through each block."""


def estimate_needs(plan: Plan) -> Needs:
    """Estimates the plan's needs, and compares them with this machine."""
    recipe = plan.recipe
    source = plan.source
    sampled = _keys_of_sampled_text(plan)
    working_bytes = _streaming_bytes(plan)
    if sampled or recipe.evaluation.tasks or recipe.format.whole_model:
        working_bytes = max(working_bytes, source.tensor_bytes)

    disk = _export_disk_bytes(plan) + _gradient_disk_bytes(plan) + _OTHER_FILES_BYTES
    if not source.file_format:
        disk += recipe.format.source_copies * source.tensor_bytes
    download, hub_cache = _download(source)

    problems = _disk_problems({absolute(plan.request.output_dir or "outputs"): disk, hub_cache: download})
    problems += missing_tools(plan)
    installed = psutil.virtual_memory().total
    if sampled and _runs_on_cpu(plan) and source.tensor_bytes > installed:
        amounts = f"{in_bytes(source.tensor_bytes)}, of {in_bytes(installed)}"
        fix = f"Use the built-in text: {' '.join(f'{key}={GENERAL}' for key in sampled)}."
        problems.append(Problem("model", f"`self` text needs the whole model in memory: {amounts}.", fix))
    return Needs(_LIBRARIES_BYTES + working_bytes, disk, download, tuple(problems), *_passes(plan))


def _keys_of_sampled_text(plan: Plan) -> list[str]:
    keys = []
    if plan.needs_calibration and plan.recipe.calibration.dataset == SELF:
        keys.append("recipe.calibration.dataset")
    if plan.recipe.evaluation.text == SELF:
        keys.append("recipe.evaluation.text")
    return keys


def _runs_on_cpu(plan: Plan) -> bool:
    return plan.recipe.device == "cpu" or not any(Path(driver).exists() for driver in _GPU_DRIVERS)


def _export_disk_bytes(plan: Plan) -> int:
    """A search holds its best trial beside the next one and, before those, each block's inputs."""
    if plan.choices is None:
        return plan.export_bytes
    source = plan.source
    trials = min(source.tensor_bytes, plan.choices.most_bytes or source.tensor_bytes)
    if plan.choices.kl_limit:
        trials *= 2
    tokens = plan.recipe.calibration.samples * plan.recipe.calibration.seq_len
    inputs: int = len(plan.anatomy.blocks) * tokens * (source.setting("hidden_size") or 0)
    return max(trials, inputs)


def _gradient_disk_bytes(plan: Plan) -> int:
    """Each block's input, whose place its gradient then takes."""
    if not plan.needs_gradients:
        return 0
    tokens = plan.recipe.calibration.samples * plan.recipe.calibration.seq_len
    width: int = plan.source.setting("hidden_size") or 0
    return (len(plan.anatomy.blocks) + 1) * tokens * width * bits_of(plan.source.dtype) // 8


def _passes(plan: Plan) -> tuple[int, int]:
    """Forward and backward. They are the least that there can be, since Quark's own algorithms search with more."""
    if not plan.needs_calibration:
        return 0, 0
    forward = 1
    # One pass gives the moments of the layers' inputs to all algorithms that want them.
    if any(algorithm.needs_text and not algorithm.needs_gradients for algorithm in plan.algorithms):
        forward += 1
    if any(algorithm.needs_source_activations for algorithm in plan.algorithms):
        forward += 1
    if plan.needs_gradients:
        return forward + 3, 2
    return forward, 0


def _streaming_bytes(plan: Plan) -> int:
    """A block and its quantized copy, the ends, FP32 room for one layer, and the activations between blocks."""
    source = plan.source
    layers = [layer for layer in plan.anatomy.layers if layer.block is not None]
    largest_block = max(_bytes_of(source, names) for names in plan.anatomy.blocks)
    largest_layer = max(layer.elements for layer in layers)
    total = 2 * largest_block + _bytes_of(source, plan.anatomy.outside) + 12 * largest_layer

    if plan.needs_calibration:
        calibration = plan.recipe.calibration
        widest = max(max(layer.rows, layer.columns) for layer in layers)
        between_blocks = calibration.samples * (source.setting("hidden_size") or widest)
        in_a_batch = 4 * min(calibration.batch_size, calibration.samples) * widest
        total += 2 * calibration.seq_len * (between_blocks + in_a_batch)
    if plan.needs_hessians:
        hessians = Counter[tuple[int | None, str]]()
        for layer in layers:
            hessians[layer.block, layer.leaf] += 4 * layer.columns**2
        total += 6 * max(hessians.values())
    if plan.needs_gradients:
        total += _gradient_memory_bytes(plan, layers)
    return total


def _gradient_memory_bytes(plan: Plan, layers: list[Layer]) -> int:
    """A block's Fisher factors; and then a batch's activations and gradients, the logits', or the solver's copies."""
    calibration = plan.recipe.calibration
    tokens = min(calibration.batch_size, calibration.samples) * calibration.seq_len
    factors = Counter[int | None]()
    widths = Counter[int | None]()
    for layer in layers:
        factors[layer.block] += 4 * layer.rows * min(layer.rows, _ROWS_IN_A_BAND)
        if layer.projection not in ("k", "v", "up"):  # These share the input factor of q or of gate.
            factors[layer.block] += 4 * layer.columns**2
        if not layer.expert or layer.expert.number < (plan.source.setting("num_experts_per_tok") or 1):
            widths[layer.block] += layer.rows + layer.columns
    in_a_batch = 12 * tokens * max(widths.values())
    logits = 10 * min(tokens, 1024) * (plan.source.setting("vocab_size") or 0)
    in_the_solver = max(48 * layer.elements + 24 * layer.columns**2 for layer in layers)
    total: int = max(factors.values()) + max(in_a_batch, logits, in_the_solver)
    return total


def _bytes_of(source: Checkpoint, names: tuple[str, ...]) -> int:
    return sum(source.tensors[name].bytes for name in names)


def _download(source: Checkpoint) -> tuple[int, Path]:
    """The bytes that are still to be fetched, and the folder that they go to."""
    if source.revision is None:
        return 0, Path()
    from huggingface_hub import constants, try_to_load_from_cache

    absent = set()
    for file in source.weight_files:
        if not try_to_load_from_cache(source.name, file, revision=source.revision):
            absent.add(file)
    count = sum(tensor.bytes for tensor in source.stored_tensors.values() if tensor.file in absent)
    return count, Path(constants.HF_HUB_CACHE)


def _disk_problems(wanted: dict[Path, int]) -> list[Problem]:
    """`wanted` holds the bytes for each folder. Folders may share a disk."""
    folder_on_disk: dict[int, Path] = {}
    bytes_on_disk = Counter[int]()
    for path, count in wanted.items():
        folder = _nearest_existing(path)
        disk = folder.stat().st_dev
        folder_on_disk.setdefault(disk, folder)
        bytes_on_disk[disk] += count

    problems = []
    for disk, folder in folder_on_disk.items():
        free = shutil.disk_usage(folder).free
        if bytes_on_disk[disk] > free:
            message = f"The job needs {in_bytes(bytes_on_disk[disk])} of disk, but {folder} has {in_bytes(free)} free."
            fix = "Free some space, or choose another disk with output_dir= (and HF_HOME, for a download)."
            problems.append(Problem("output_dir", message, fix))
    return problems


def _nearest_existing(path: Path) -> Path:
    while not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        path = path.parent
    return path
