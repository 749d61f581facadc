"""Estimates how long a job will take, from the work in its plan and a short measurement of this machine.

The factors below were fitted to jobs on a CPU. `benchmarks/duration.py` compares the estimate with other jobs.
"""

import json
import os
import platform
import subprocess
import sys
import time
from typing import NamedTuple

from hyperquant.config import catalog
from hyperquant.core import cache
from hyperquant.model.layer import Layer
from hyperquant.model.storage import is_rounded_in_one_step
from hyperquant.planning.machine import has_driver, this_machine
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import weights_in

_PROBE = "hyperquant.runtime.speed_probe"
_MOST_SECONDS_TO_MEASURE = 120
_DISK_BYTES_IN_A_SECOND = 1e9

# In calls of torch: importing the libraries, and what is done for each layer whatever its size.
_CALLS_TO_START = 2.5e6
_CALLS_FOR_A_LAYER = 500
# In steps over a value: copying or rounding a weight, solving for it, and all that is no product in a layer's pass.
_STEPS_TO_COPY = 8
_STEPS_TO_ROUND = 25
_STEPS_TO_SOLVE = 300
_STEPS_AROUND_A_PRODUCT = 3


class Speeds(NamedTuple):
    """The seconds that one step of each kind takes."""

    product: float
    wide_product: float
    """These two are for multiplying and adding once, in BF16 and in FP32."""
    value: float
    """This is for scaling and rounding one value."""
    call: float


def estimate_seconds(plan: Plan) -> int | None:
    """The time to quantize, verify and measure fidelity. It is None for a search, and for another program's work."""
    if plan.choices or plan.recipe.format.source_copies or not (speeds := measured_speeds(plan.recipe.device)):
        return None
    recipe, layers = plan.recipe, plan.condensed.anatomy.layers
    rounded = list(plan.condensed.selection.schemes)
    for_a_token = 0.0
    for layer in plan.used_by_a_token(layer for layer in layers if layer.block is not None):
        for_a_token += layer.elements * speeds.product
        for_a_token += (layer.rows + layer.columns) * _STEPS_AROUND_A_PRODUCT * speeds.value

    shared = _writing(plan, speeds)
    if plan.needs_calibration:
        shared += plan.calibration_tokens * for_a_token * (1 + sum(algorithm.passes for algorithm in plan.algorithms))
        if plan.feeds_errors_forward:
            shared += _error_feedback(plan, rounded, speeds)
    measuring = 0.0
    if recipe.evaluation.text and plan.can_run:
        # Both models run, and tracing the loss takes as much again. It decodes each weight twice.
        head = plan.anatomy.head.elements * speeds.wide_product if plan.anatomy.head else 0
        measuring = recipe.evaluation.samples * recipe.evaluation.seq_len * (4 * for_a_token + head)
        measuring += weights_in(rounded) * 2 * _STEPS_TO_ROUND * speeds.value
    # Workers on one CPU share the cores that were measured together.
    workers = plan.worker_count if this_machine(recipe.device).uses_gpu else 1
    return round(_CALLS_TO_START * speeds.call + shared / workers + measuring)


def _writing(plan: Plan, speeds: Speeds) -> float:
    """Reading, rounding, checking and writing the weights, or else moving their bytes, if the disk is slower."""
    seconds = plan.source.parameters * _STEPS_TO_COPY * speeds.value
    for layer, name in plan.condensed.selection.schemes.items():
        is_quick = name in catalog.schemes() and is_rounded_in_one_step(catalog.schemes()[name])
        rounds = (1 if is_quick else 2) + (layer.tensor in plan.source.encoded_weights)
        for_one = layer.elements * rounds * _STEPS_TO_ROUND * speeds.value + _CALLS_FOR_A_LAYER * speeds.call
        seconds += layer.copies * for_one
    return max(seconds, (plan.source.stored_bytes + plan.export_bytes) / _DISK_BYTES_IN_A_SECOND)


def _error_feedback(plan: Plan, layers: list[Layer], speeds: Speeds) -> float:
    """Each input's moments, and then a factorization and a solve for each matrix. Gradients double all that."""
    sides = 2 if plan.needs_gradients else 1
    moments = plan.calibration_tokens * sum(layer.columns**2 for layer in plan.used_by_a_token(layers)) * speeds.product
    products = sum(layer.copies * layer.columns**2 * (layer.columns / 6 + layer.rows) for layer in layers)
    return sides * (moments + products * speeds.wide_product + weights_in(layers) * _STEPS_TO_SOLVE * speeds.value)


def measured_speeds(device: str) -> Speeds | None:
    """The speeds of the device that a job would use, which are kept for the day. None if it cannot be measured."""
    name = "cpu"
    if this_machine(device).uses_gpu:
        name = device if device.startswith("cuda") else "cuda"
        if not has_driver():
            return None

    def measure() -> dict[str, float]:
        command = [sys.executable, "-P", "-m", _PROBE, name]
        done = subprocess.run(command, capture_output=True, check=True, timeout=_MOST_SECONDS_TO_MEASURE)
        return dict(json.loads(done.stdout))

    cores = [os.getenv("OMP_NUM_THREADS"), len(os.sched_getaffinity(0)) if sys.platform == "linux" else None]
    key = [platform.node(), name, cores, cache.versions(), time.strftime("%F")]
    try:
        return Speeds(**cache.cached("speeds", key, measure))
    except subprocess.SubprocessError:
        return None
