"""Checks a Quark checkpoint against its own config and against its source."""

from dataclasses import dataclass

from hyperquant.core.errors import Problem
from hyperquant.formats.kept_files import check_config, check_files
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.structure import check_structure
from hyperquant.formats.quark.values import check_values


@dataclass(frozen=True)
class Verification:
    """What checking an export found. A sound export has no faults."""

    faults: tuple[Problem, ...]
    layer_errors: dict[str, float]
    """The relative error of each layer's weights, where they can be compared with the source's."""


def verify(contents: Contents) -> Verification:
    """Checks the export's files, config, tensor layout and values, and returns all the faults found."""
    faults = [*check_files(contents), *check_config(contents), *check_structure(contents)]
    value_faults, layer_errors = check_values(contents)
    return Verification((*faults, *value_faults), layer_errors)


__all__ = ["Contents", "Verification", "verify"]
