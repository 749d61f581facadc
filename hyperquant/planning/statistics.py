"""The memory that algorithms take for what they learn of each layer: Hessians, or Fisher factors."""

from collections.abc import Sequence

from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan

MOST_BYTES_FOR_A_GROUP = 8_000_000_000
"""A block's experts are taken in groups whose statistics stay within this, and within the memory that is free."""
MOST_ROWS_IN_A_BAND = 640
"""A Fisher matrix's output factor is kept only for bands of rows along its diagonal."""


def statistics_bytes(plan: Plan, layers: Sequence[Layer]) -> int:
    """What the plan's algorithms hold for these layers of one block, in FP32."""
    if not (plan.needs_hessians or plan.needs_gradients):
        return 0
    gated = {layer.parent for layer in layers if layer.projection == "gate"}
    values = 0
    for layer in layers:
        if layer.projection not in ("k", "v") and (layer.projection != "up" or layer.parent not in gated):
            values += layer.columns**2  # The others share that of q or of gate.
        if plan.needs_gradients:
            values += layer.rows * min(layer.rows, MOST_ROWS_IN_A_BAND)
    return 4 * values
