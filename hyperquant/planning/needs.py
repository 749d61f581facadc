"""Estimates the memory and disk that the job itself needs, on this machine."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hyperquant.core.errors import Problem
from hyperquant.core.locations import absolute
from hyperquant.core.private import GENERAL, SELF
from hyperquant.core.units import in_bytes
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.formats import missing_tools
from hyperquant.planning.machine import Machine, this_machine
from hyperquant.planning.memory import GPU_RUNTIME_BYTES, LIBRARIES_BYTES, state_bytes, streaming_peaks, task_bytes
from hyperquant.planning.plan import Plan

_OTHER_FILES_BYTES = 50_000_000
_SCORE_ON_SERVERS = (
    "Make the model with no tasks, serve it and its source on other GPUs, and then use "
    "`hyperquant evaluate RUN recipe.evaluation.backend=server source_url=… export_url=…`."
)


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
    gpu_memory_bytes: int | None = None
    """On one GPU, for the work that goes a block at a time. It is None if the job runs on the CPU."""
    whole_model_bytes: int = 0
    """For tasks and `self` text: on all GPUs together or, if the job runs on the CPU, as part of `memory_bytes`."""
    gpus: tuple[int, ...] = ()
    """The memory of each GPU that the job would use, where that is known."""
    warnings: tuple[Problem, ...] = ()
    """What will probably not fit. These rest on estimates, so they do not stop the job."""
    seconds: int | None = None
    """How long it will take, where a plan has estimated that."""


def estimate_needs(plan: Plan, finished_bytes: int = 0) -> Needs:
    """Estimates the plan's needs, and compares them with this machine, where a stopped job left `finished_bytes`."""
    recipe = plan.recipe
    source = plan.source
    machine = this_machine(recipe.device)
    peaks = streaming_peaks(plan, machine.uses_gpu)
    # Each worker holds a whole block. Those beyond this machine's GPUs must be on other machines.
    workers_here = min(plan.worker_count, len(machine.gpus) or plan.worker_count)
    memory = workers_here * (LIBRARIES_BYTES + peaks.memory_bytes)
    if recipe.format.whole_model:
        memory = max(memory, LIBRARIES_BYTES + source.tensor_bytes)
    gpu_memory = None if peaks.gpu_bytes is None else GPU_RUNTIME_BYTES + peaks.gpu_bytes
    warnings = list(_streaming_warnings(memory, gpu_memory, machine))

    sampled = _keys_of_sampled_text(plan)
    whole_model = source.tensor_bytes if sampled else 0
    if (recipe.evaluation.tasks or recipe.evaluation.answers) and recipe.evaluation.backend != "server":
        whole_model = task_bytes(plan)
        warnings += task_warnings(whole_model, machine)
    if not machine.uses_gpu:
        memory = max(memory, LIBRARIES_BYTES + whole_model)

    disk = _export_disk_bytes(plan) + 2 * state_bytes(plan) + _OTHER_FILES_BYTES
    if plan.needs_gradients:
        # Each block's input, whose place its gradient then takes.
        disk += (len(plan.anatomy.blocks) + 1) * state_bytes(plan)
    if not source.file_format:
        disk += recipe.format.source_copies * source.tensor_bytes
    download, hub_cache = _download(source)
    output = absolute(plan.request.output_dir or "outputs")
    problems = list(_disk_problems({output: max(disk - finished_bytes, 0), hub_cache: download}))
    problems += missing_tools(plan)
    problems += _sampling_problems(sampled, source, machine)
    forward, backward = _passes(plan)
    return Needs(
        memory_bytes=memory,
        disk_bytes=disk,
        download_bytes=download,
        problems=tuple(problems),
        forward_passes=forward,
        backward_passes=backward,
        gpu_memory_bytes=gpu_memory,
        whole_model_bytes=whole_model,
        gpus=machine.gpus,
        warnings=tuple(warnings),
    )


def task_warnings(needed: int, machine: Machine) -> list[Problem]:
    """The warning, if there is one, that tasks which need these bytes cannot be scored on this machine."""
    room = machine.memory_bytes - LIBRARIES_BYTES
    has = f"this machine has {in_bytes(machine.memory_bytes)}"
    if machine.uses_gpu:
        room = sum(machine.gpus) - len(machine.gpus) * GPU_RUNTIME_BYTES
        has = f"this machine's GPUs have {in_bytes(sum(machine.gpus))}"
    if needed <= room or (machine.uses_gpu and not machine.gpus):
        return []
    message = f"Scoring tasks holds the whole model, in about {in_bytes(needed)}, and {has}."
    return [Problem("recipe.evaluation.tasks", message, _SCORE_ON_SERVERS)]


def _streaming_warnings(memory: int, gpu_memory: int | None, machine: Machine) -> Iterator[Problem]:
    if memory > machine.memory_bytes:
        amounts = f"about {in_bytes(memory)} of memory, and this machine has {in_bytes(machine.memory_bytes)}"
        fix = "Use a larger machine, fewer workers, a smaller recipe.calibration.batch_size, or no algorithm."
        yield Problem("model", f"Quantizing needs {amounts}.", fix)
    if gpu_memory and machine.gpus and gpu_memory > machine.gpus[0]:
        amounts = f"about {in_bytes(gpu_memory)} on one GPU, which has {in_bytes(machine.gpus[0])}"
        fix = "Use a larger GPU, a smaller recipe.calibration.batch_size, or recipe.device=cpu."
        yield Problem("recipe.device", f"Quantizing needs {amounts}.", fix)


def _sampling_problems(keys: list[str], source: Checkpoint, machine: Machine) -> list[Problem]:
    """What does not fit the GPUs stays in main memory."""
    room = machine.memory_bytes + sum(machine.gpus)
    if not keys or source.tensor_bytes <= room or (machine.uses_gpu and not machine.gpus):
        return []
    amounts = f"{in_bytes(source.tensor_bytes)}, of {in_bytes(room)}"
    fix = f"Use the built-in text: {' '.join(f'{key}={GENERAL}' for key in keys)}."
    return [Problem("model", f"`self` text needs the whole model in memory: {amounts}.", fix)]


def _keys_of_sampled_text(plan: Plan) -> list[str]:
    keys = []
    if plan.needs_calibration and plan.recipe.calibration.dataset == SELF:
        keys.append("recipe.calibration.dataset")
    if plan.recipe.evaluation.text == SELF:
        keys.append("recipe.evaluation.text")
    return keys


def _export_disk_bytes(plan: Plan) -> int:
    """A search holds its best trial beside the next one and, before those, each block's inputs."""
    if plan.choices is None:
        return plan.export_bytes
    source = plan.source
    trials = min(source.tensor_bytes, plan.choices.most_bytes or source.tensor_bytes)
    if plan.choices.kl_limit:
        trials *= 2
    return max(trials, len(plan.anatomy.blocks) * plan.calibration_tokens * source.size("hidden_size"))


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
    if not plan.needs_gradients:
        return forward, 0
    # The gradients take a pass forward and one both ways. Each algorithm that uses them takes one more.
    both_ways = 1 + sum(algorithm.needs_gradients for algorithm in plan.algorithms)
    return forward + 1 + both_ways, both_ways


def _download(source: Checkpoint) -> tuple[int, Path]:
    """The bytes that are still to be fetched, and the folder that they go to."""
    if source.merge:
        of_adapter, of_base = map(_download, source.parts)
        return of_adapter[0] + of_base[0], max(of_adapter, of_base)[1]
    if source.revision is None:
        return 0, Path()
    from huggingface_hub import constants, try_to_load_from_cache

    absent = {it for it in source.weight_files if not try_to_load_from_cache(source.name, it, revision=source.revision)}
    count = sum(tensor.bytes for tensor in source.stored_tensors.values() if tensor.file in absent)
    return count, Path(constants.HF_HUB_CACHE)


def _disk_problems(wanted: dict[Path, int]) -> Iterator[Problem]:
    """`wanted` holds the bytes for each folder. Folders may share a disk."""
    folder_on_disk: dict[int, Path] = {}
    bytes_on_disk = Counter[int]()
    for path, count in wanted.items():
        # Path.exists would raise on an overlong name.
        folder = next(filter(os.path.exists, (path, *path.parents)))
        disk = folder.stat().st_dev
        folder_on_disk.setdefault(disk, folder)
        bytes_on_disk[disk] += count

    for disk, folder in folder_on_disk.items():
        free = shutil.disk_usage(folder).free
        if bytes_on_disk[disk] > free:
            message = f"The job needs {in_bytes(bytes_on_disk[disk])} of disk, but {folder} has {in_bytes(free)} free."
            fix = "Free some space, or choose another disk with output_dir= (and HF_HOME, for a download)."
            yield Problem("output_dir", message, fix)
