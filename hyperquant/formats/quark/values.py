"""The export's numbers are sound: usable scales, untouched exclusions, weights near the source's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.core.errors import Problem
from hyperquant.core.memory import return_freed_memory
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.formats.quark.contents import Contents, Quantized
from hyperquant.formats.quark.structure import layout_faults
from hyperquant.runtime.reader import is_sound, read_tensors, weight_of
from hyperquant.runtime.workers import ALONE, Workers
from hyperquant.schemes import hadamard
from hyperquant.schemes.dequantize import decode_scale, dequantize
from hyperquant.schemes.storage import INPUT_ROTATION

_SCALE = re.compile(r"(weight|input|output)_scale(_2|_inv)?$")
# The most that rounding can move a weight: a share of itself, plus a share of the largest weight under
# the same scale. Each has room for the BF16 arithmetic in which Quark rounds.
_ROUNDING = {
    "fp8_e4m3": (0.08, 1e-5),
    "fp6_e2m3": (0.08, 0.02),
    "fp6_e3m2": (0.15, 0.003),
    "fp4": (0.27, 0.08),
    "int8": (0.02, 0.005),
    "int4": (0.08, 0.08),
    "uint4": (0.02, 0.08),
}
# Other tools round an MXFP8 scale down, which clips values of up to 512 to 448.
_MOST_CLIPPED_IN_MXFP8 = 0.13
# GPTQ and its kin move weights on purpose, so only the whole layer is judged. Unrelated weights score 1.4.
_MOST_ERROR_WITH_FEEDBACK = 0.8
_CHUNK = 1 << 18


def check_values(contents: Contents, workers: Workers = ALONE) -> tuple[list[Problem], dict[str, float]]:
    """Reads all of the export's tensors and returns the faults in their values. The workers take its blocks in turn.

    Also returns the relative error of each layer whose weights can be compared with the source's.
    """
    quantized = {layer.name: layer for layer in contents.quantized}
    mine: list[Problem] = []
    my_errors: dict[str, float] = {}
    for modules in workers.share_of(_by_block(contents.modules)):
        mine += _block_faults(contents, quantized, modules, my_errors)
        return_freed_memory()
    mine += _changed_tensors(contents, workers)

    faults = []
    errors = {}
    for their_faults, their_errors in workers.from_all((mine, my_errors)):
        faults += their_faults
        errors |= their_errors
    return faults, {name: errors[name] for name in quantized if name in errors}


def _block_faults(
    contents: Contents, quantized: Mapping[str, Quantized], modules: list[str], errors: dict[str, float]
) -> Iterator[Problem]:
    values = read_tensors(contents.export, _tensor_names(contents, modules))
    with_bad_scales = set()
    for fault in _scale_faults(contents, quantized, values):
        yield fault
        with_bad_scales.add(fault.where.rpartition(".")[0])
    for name, value in values.items():
        is_quantized = name.removesuffix(".weight") in quantized or _SCALE.search(name)
        if not is_quantized and not is_sound(value):
            yield Problem(name, "It holds NaN or infinite values.", REQUANTIZE)
    layers = []
    for module in modules:
        if module in quantized and module not in with_bad_scales:
            layers.append(quantized[module])
    yield from _weight_faults(contents, layers, values, errors)


def _tensor_names(contents: Contents, modules: list[str]) -> list[str]:
    names = []
    for module in modules:
        for suffix in contents.modules[module]:
            names.append(f"{module}.{suffix}".lstrip("."))
    return names


def _by_block(names: Iterable[str]) -> list[list[str]]:
    """Reading a block at a time keeps memory flat."""
    blocks = defaultdict(list)
    for name in names:
        blocks[re.sub(r"(?<=\d)\..*", "", name)].append(name)
    return list(blocks.values())


def _scale_faults(
    contents: Contents, quantized: Mapping[str, Quantized], values: Mapping[str, torch.Tensor]
) -> Iterator[Problem]:
    for name, stored in values.items():
        if not _SCALE.search(name) or (contents.source and name in contents.source.tensors):
            continue
        layer = quantized.get(name.rpartition(".")[0])
        encoding = "e8m0"
        if layer and layer.scheme:
            encoding = layer.scheme.scale
        low, high = _extremes(decode_scale(stored, encoding))
        limit = math.inf
        if stored.element_size() > 1:
            # On gfx942 the engines double FP8 scales, in the type that they are stored in.
            limit = torch.finfo(stored.dtype).max / 2
        # A small float's scale rounds to zero over a group of weights that are all but zero.
        zero_is_rounding = stored.element_size() == 1 and low == 0 < high
        if math.isnan(low):
            yield Problem(name, "This scale is NaN.", REQUANTIZE)
        elif high >= limit:
            yield Problem(name, "This scale is infinite, or becomes so when an engine doubles it.", REQUANTIZE)
        elif low <= 0 and not zero_is_rounding:
            yield Problem(name, "This scale is zero or negative.", REQUANTIZE)
        elif low == high == 1:
            fix = "Quantize again, with calibration text that reaches this layer."
            yield Problem(name, "This scale is 1.0, the default: it was never calibrated.", fix)


def _weight_faults(
    contents: Contents, layers: list[Quantized], values: Mapping[str, torch.Tensor], errors: dict[str, float]
) -> Iterator[Problem]:
    """Also records each layer's relative error in `errors`."""
    declared = contents.declared
    source = contents.source
    if declared.rotated:
        source = None
    originals = {}
    if source:
        originals = read_tensors(source, {layer.source.tensor for layer in layers if layer.source})

    for layer in layers:
        if layer.scheme is None or any(layout_faults(layer)):
            continue
        stored = {suffix: values[f"{layer.name}.{suffix}"] for suffix in layer.tensors}
        weights = dequantize(layer.scheme, stored, declared.packing)
        if INPUT_ROTATION in stored:
            rotation = stored[INPUT_ROTATION]
            if not hadamard.is_sylvester(rotation) or weights.shape[1] % len(rotation):
                continue  # That is a fault of its own.
            weights = hadamard.rotate(weights, rotation)
        if not weights.sum().isfinite():
            yield Problem(f"{layer.name}.weight", "It holds NaN or infinite weights.", REQUANTIZE)
        elif source and layer.source:
            original = weight_of(layer.source, originals)
            if declared.rescaled:
                original = _rescaled_like(weights, original)
            error, beyond_rounding = _compare(layer.scheme, weights, original)
            errors[layer.name] = error
            if declared.algorithms:
                is_too_far = error > _MOST_ERROR_WITH_FEEDBACK
            else:
                is_too_far = beyond_rounding
            if is_too_far:
                message = f"It is further from the source than rounding explains (relative error {error:.2f})."
                yield Problem(f"{layer.name}.weight", message, "Check that this is its source, or quantize again.")


def _rescaled_like(weights: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Smoothing gives each row and column a factor that the export does not record, so their norms are matched."""
    scaled = source.to(torch.float32, copy=True)
    if not weights.any():
        return scaled
    for axis in (0, 1, 0, 1):
        export_norms = torch.linalg.vector_norm(weights, dim=axis, keepdim=True)
        source_norms = torch.linalg.vector_norm(scaled, dim=axis, keepdim=True)
        scaled *= (export_norms / source_norms).nan_to_num_(1, 1)
    return scaled


def _compare(scheme: Scheme, weights: torch.Tensor, source: torch.Tensor) -> tuple[float, bool]:
    """The relative error, and whether any weight moved further than rounding can move it."""
    of_itself, of_largest = _ROUNDING[scheme.weights]
    if scheme.has_fp8_groups and scheme.scale == "e8m0":
        of_itself = _MOST_CLIPPED_IN_MXFP8
    low, high = _extremes(source)
    largest = max(abs(low), abs(high))
    # Scales have a limited range too, which costs the smallest groups their precision.
    least_underflow = 2**-16 if scheme.scale == "e5m3" else 2**-23
    underflow = max(largest * 2e-5, least_underflow)

    width = source.shape[1]
    if scheme.per == "group" and scheme.group_size:
        width = scheme.group_size
    groups_in_a_chunk = max(1, _CHUNK // width)
    export_chunks = weights.view(-1, width).split(groups_in_a_chunk)
    source_chunks = source.reshape(-1, width).split(groups_in_a_chunk)
    squared_error = 0.0
    squared_source = 0.0
    beyond_rounding = False
    for export_chunk, source_chunk in zip(export_chunks, source_chunks, strict=True):
        original = source_chunk.to(torch.float32, copy=True)
        error = (export_chunk - original).abs_()
        size = original.abs_()
        squared_error += float(error.flatten() @ error.flatten())
        squared_source += float(size.flatten() @ size.flatten())
        largest_under_scale = largest if scheme.per in ("tensor", "block") else size.amax(1)
        allowed = of_largest * largest_under_scale + underflow
        worst = error.sub_(size, alpha=of_itself).amax(1)
        if (worst > allowed).any():
            beyond_rounding = True
    return math.sqrt(squared_error / (squared_source or 1)), beyond_rounding


def _changed_tensors(contents: Contents, workers: Workers) -> Iterator[Problem]:
    source = contents.source
    declared = contents.declared
    if source is None:
        return
    quantized = {f"{layer.name}.weight" for layer in contents.quantized}
    export_names = {}
    for name in source.tensors:
        export_name = contents.counterpart(name)
        if export_name and export_name not in quantized:
            export_names[name] = export_name

    for names in workers.share_of(_by_block(export_names)):
        source_values = read_tensors(source, names)
        export_values = read_tensors(contents.export, [export_names[name] for name in names])
        for name in names:
            export_name = export_names[name]
            old = source_values[name]
            new = export_values[export_name]
            # Smoothing moves factors into norms and biases; a rotation reaches every matrix too.
            may_differ = declared.rotated or (declared.rescaled and old.dim() == 1)
            if may_differ and old.shape == new.shape:
                continue
            if (old.dtype, old.shape) != (new.dtype, new.shape) or not torch.equal(_bytes(old), _bytes(new)):
                yield Problem(export_name, "It is not quantized, yet it differs from the source's.", REQUANTIZE)


def _extremes(tensor: torch.Tensor) -> tuple[float, float]:
    low, high = tensor.aminmax()
    return float(low), float(high)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
