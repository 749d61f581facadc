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
from hyperquant.planning.algorithms import ERROR_FEEDBACK
from hyperquant.planning.formats import missing_tools
from hyperquant.planning.plan import Plan
from hyperquant.text.sources import SELF

_LIBRARIES_BYTES = 700_000_000
_OTHER_FILES_BYTES = 50_000_000
_GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


@dataclass(frozen=True)
class Needs:
    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    problems: tuple[Problem, ...]
    """Why this machine cannot do the job, though another could."""


def estimate_needs(plan: Plan) -> Needs:
    recipe, source = plan.recipe, plan.source
    sampled = [
        key
        for key, name in (
            ("recipe.calibration.dataset", plan.needs_calibration and recipe.calibration.dataset),
            ("recipe.evaluation.text", recipe.evaluation.text),
        )
        if name == SELF
    ]
    memory = _LIBRARIES_BYTES + max(
        _streaming_bytes(plan),
        source.tensor_bytes if sampled or recipe.evaluation.tasks or recipe.format == "onnx" else 0,
    )
    # GGUF and ONNX go through a copy that is not quantized.
    copies = {"gguf": 0 if source.is_gguf else 1, "onnx": 3}.get(recipe.format, 0)
    disk = _export_disk_bytes(plan) + copies * source.tensor_bytes + _OTHER_FILES_BYTES
    download, hub_cache = _download(plan)

    problems = _disk_problems({absolute(plan.request.output_dir or "outputs"): disk, hub_cache: download})
    problems += missing_tools(plan.request, source)
    on_cpu = recipe.device == "cpu" or not any(Path(driver).exists() for driver in _GPU_DRIVERS)
    if sampled and on_cpu and source.tensor_bytes > (installed := psutil.virtual_memory().total):
        message = (
            f"`self` text needs the whole model in memory: {in_bytes(source.tensor_bytes)}, of {in_bytes(installed)}."
        )
        problems.append(
            Problem("model", message, f"Name a data set: {' '.join(f'{key}=wikitext' for key in sampled)}.")
        )
    return Needs(memory, disk, download, tuple(problems))


def _export_disk_bytes(plan: Plan) -> int:
    """A search holds its best trial beside the next one and, before those, each block's inputs."""
    if plan.choices is None:
        return plan.export_bytes
    source, calibration = plan.source, plan.recipe.calibration
    largest = min(source.tensor_bytes, plan.choices.most_bytes or source.tensor_bytes)
    inputs = len(plan.anatomy.blocks) * calibration.samples * calibration.seq_len * (source.setting("hidden_size") or 0)
    return max(largest * (2 if plan.choices.kl_limit else 1), inputs)


def _streaming_bytes(plan: Plan) -> int:
    """A block and its quantized copy, the ends, FP32 room for one layer, and the activations between blocks."""
    source, anatomy, calibration = plan.source, plan.anatomy, plan.recipe.calibration
    block = max(sum(source.tensors[name].bytes for name in names) for names in anatomy.blocks)
    ends = sum(source.tensors[name].bytes for name in anatomy.outside)
    layers = [layer for layer in anatomy.layers if layer.block is not None]
    total = 2 * block + ends + 12 * max(layer.rows * layer.columns for layer in layers)
    if plan.needs_calibration:
        widest = max(max(layer.rows, layer.columns) for layer in layers)
        stored = calibration.samples * (source.setting("hidden_size") or widest)
        total += 2 * calibration.seq_len * (stored + 4 * min(calibration.batch_size, calibration.samples) * widest)
    if set(plan.recipe.algorithm) & set(ERROR_FEEDBACK):
        hessians = Counter[tuple[int | None, str]]()
        for layer in layers:
            hessians[layer.block, layer.leaf] += 4 * layer.columns**2
        total += 6 * max(hessians.values())
    return total


def _download(plan: Plan) -> tuple[int, Path]:
    source = plan.source
    if source.revision is None:
        return 0, Path()
    from huggingface_hub import constants, try_to_load_from_cache

    absent = {
        file for file in source.weight_files if not try_to_load_from_cache(source.name, file, revision=source.revision)
    }
    return sum(t.bytes for t in source.tensors.values() if t.file in absent), Path(constants.HF_HUB_CACHE)


def _disk_problems(wanted: dict[Path, int]) -> list[Problem]:
    by_disk: dict[int, tuple[Path, int]] = {}
    for path, count in wanted.items():
        existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 (Path.exists raises on an overlong name)
        first, so_far = by_disk.get(existing.stat().st_dev, (existing, 0))
        by_disk[existing.stat().st_dev] = first, so_far + count
    fix = "Free some space, or choose another disk with output_dir= (and HF_HOME, for a download)."
    return [
        Problem("output_dir", f"The job needs {in_bytes(count)} of disk, but {path} has {in_bytes(free)} free.", fix)
        for path, count in by_disk.values()
        if count > (free := shutil.disk_usage(path).free)
    ]
