"""Checks a Quark checkpoint against its own config and against its source."""

import torch

from hyperquant.formats.findings import Verification
from hyperquant.formats.kept_files import check_config, check_files
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.online_rotation import rotation_faults
from hyperquant.formats.quark.structure import check_structure
from hyperquant.formats.quark.values import check_values
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.workers import ALONE, Workers


def verify(contents: Contents, workers: Workers = ALONE, device: torch.device | None = None) -> Verification:
    """Checks the export's files, config, tensor layout and values, and returns all the faults found.

    The weights are decoded on `device`, which by default is a GPU if there is one.
    """
    faults = list(check_files(contents.export, contents.source, contents.is_ours))
    if contents.source:
        faults += check_config(contents.export, contents.source, contents.is_ours, _has_own_head(contents))
    faults += check_structure(contents)
    faults += rotation_faults(contents)
    value_faults, layer_errors = check_values(contents, device or choose_devices("auto").first, workers)
    return Verification((*faults, *value_faults), layer_errors)


def _has_own_head(contents: Contents) -> bool:
    """A rotated or quantized head no longer equals the embedding."""
    if contents.declared.rotated:
        return True
    return any(layer.source and layer.source.role == "head" for layer in contents.quantized)
