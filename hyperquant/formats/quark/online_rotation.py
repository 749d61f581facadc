"""The matrices by which an export's inputs are rotated agree with its config, and an engine can apply them."""

from collections.abc import Iterator

import torch

from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem, some
from hyperquant.formats.declared import name_of
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quark.contents import Contents
from hyperquant.model.engine_names import EngineNames
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.online_rotation import is_mxfp4, takes_rotation
from hyperquant.runtime.reader import read_tensors
from hyperquant.schemes.hadamard import is_sylvester
from hyperquant.schemes.storage import INPUT_ROTATION


def rotation_faults(contents: Contents) -> Iterator[Problem]:
    """Yields a fault for each way in which a loader would miss a rotation, or apply another one."""
    stored = contents.rotated_inputs
    entry = contents.declared.first_rotation or {}
    named = set((entry.get("online_config") or {}).get("online_rotation_layers") or ())
    if named - stored and not contents.shared_rotations:
        where = some((f"{name}.{INPUT_ROTATION}" for name in sorted(named - stored)), 2)
        yield Problem(where, "The config rotates this layer's input, but its matrix is missing.", REQUANTIZE)
    # Where another tool's config names no layer, Quark's importer works them out from the rest of the entry.
    must_be_named = named or contents.is_ours or not entry
    if stored - named and must_be_named:
        message = "Its weights are rotated, but the config does not say to rotate its input."
        yield Problem(some(sorted(stored - named), 2), message, REQUANTIZE)
    if contents.is_ours:
        yield from _other_matrices(contents)


def _other_matrices(contents: Contents) -> Iterator[Problem]:
    """Quark also writes trained matrices and ones of other sizes, which only its own importer applies."""
    entry = contents.declared.first_rotation or {}
    names = [f"{name}.{INPUT_ROTATION}" for name in sorted(contents.rotated_inputs)]
    for name, matrix in read_tensors(contents.export, names).items():
        size = entry.get("rotation_size") or len(matrix)
        if matrix.dtype != torch.int8 or not is_sylvester(matrix) or len(matrix) != size:
            message = f"It is not Sylvester's Hadamard matrix of size {size} in INT8, the only one that engines apply."
            yield Problem(name, message, REQUANTIZE)


def unloadable_rotations(contents: Contents, engine: Engine) -> Iterator[Problem]:
    """Yields a fault if the engine cannot rotate these layers' inputs."""
    stored = contents.rotated_inputs
    fix = f"Quantize it again with engine={engine.name}."
    if contents.shared_rotations:
        yield Problem(some(contents.shared_rotations), f"{engine.title} reads only each layer's own rotation.", fix)
    if not stored:
        return
    if not engine.online_rotation:
        yield Problem(some(sorted(stored), 2), f"Its input must be rotated, which {engine.title} does not do.", fix)
        return

    yield from _other_matrices(contents)
    engine_names = EngineNames(contents.export, engine)
    schemes = {layer.name: name_of(layer.scheme) for layer in contents.quantized}
    refused = []
    for group in in_fused_groups(contents.anatomy.layers):
        names = [layer.name for layer in group]
        loads = all(is_mxfp4(schemes.get(layer.name)) and takes_rotation(layer, engine_names) for layer in group)
        if not stored.isdisjoint(names) and not (loads and stored.issuperset(names)):
            refused += names
    if refused:
        message = f"{engine.title} rotates only MXFP4 layers of attention and dense MLPs, and fused ones all alike."
        yield Problem(some(refused, 2), message, fix)
