"""Checks a Quark checkpoint against its own config and against its source."""

from collections.abc import Iterator

import torch

from hyperquant.core.errors import Problem
from hyperquant.formats.checks.report import verify_contents
from hyperquant.formats.findings import REQUANTIZE, Verification
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.online_rotation import rotation_faults
from hyperquant.runtime.workers import ALONE, Workers
from hyperquant.schemes.storage import scale_suffix_in


def verify(contents: Contents, workers: Workers = ALONE, device: torch.device | None = None) -> Verification:
    """Returns the faults that the shared checks find, and those in the output scales and the online rotations."""
    return verify_contents(contents, [*missing_output_scales(contents), *rotation_faults(contents)], workers, device)


def missing_output_scales(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each scale of the KV cache or of attention that the config calls for in vain."""
    declared = contents.declared
    outside_language_model = {layer.name for layer in contents.plain if layer.role == "other"}
    for module, tensors in contents.modules.items():
        if module in outside_language_model or "weight" not in tensors or "output_scale" in tensors:
            continue
        quantizes_output = scale_suffix_in(tensors) and declared.layer_config(module).get("output_tensors")
        if declared.caches_module(module) or quantizes_output:
            yield Problem(f"{module}.output_scale", "This KV-cache or attention scale is missing.", REQUANTIZE)
    anatomy = contents.anatomy
    for layer in anatomy.layers:
        for piece in anatomy.keys_and_values_in(layer):
            # Quark's own exports of such a model declare the whole layer, and its pattern may match a piece too.
            is_declared = declared.caches(piece) and not declared.caches(layer)
            if is_declared and piece.name not in contents.modules:
                yield Problem(f"{piece.name}.output_scale", "This KV-cache scale is missing.", REQUANTIZE)
