"""Tells whether a model is measured on text that it was calibrated on."""

from collections import Counter
from pathlib import Path

from hyperquant.config.schema import Recipe
from hyperquant.text.sources import GENERAL, SELF
from hyperquant.text.tokens import Sample


def was_calibrated_on(recipe: Recipe, calibration: list[Sample], held_out: list[Sample]) -> bool:
    """Return whether a held-out sample is among the calibration samples, as far as the shorter of the two goes."""
    name = recipe.calibration.dataset
    if not calibration or not held_out:
        return False
    if name == recipe.evaluation.text:
        if name in (GENERAL, SELF):
            return False
        if Path(name).is_absolute() and recipe.calibration.column == recipe.evaluation.column:
            return True
    length = min(recipe.calibration.seq_len, recipe.evaluation.seq_len)
    return not _own_openings(calibration, length).isdisjoint(_own_openings(held_out, length))


def _own_openings(samples: list[Sample], length: int) -> set[tuple[int, ...]]:
    """An opening that several samples share is a system prompt or the like, and tells nothing of their text."""
    counts = Counter(tuple(sample[:length]) for sample in samples)
    return {opening for opening, count in counts.items() if count == 1}
