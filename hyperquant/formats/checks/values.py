"""The export's numbers are sound: usable scales, untouched exclusions, weights near the source's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.core.errors import Problem
from hyperquant.core.memory import return_freed_memory
from hyperquant.formats.checks.contents import ExportContents, Quantized
from hyperquant.formats.checks.structure import layout_faults
from hyperquant.formats.declared import CODES, Declared, name_of
from hyperquant.formats.findings import REQUANTIZE
from hyperquant.model.layer import Layer
from hyperquant.runtime.reader import is_sound, read_tensors, weight_of
from hyperquant.runtime.workers import ALONE, Workers
from hyperquant.schemes import hadamard
from hyperquant.schemes.dequantize import decode_scale
from hyperquant.schemes.storage import INPUT_ROTATION, sharing_a_scale

_SCALE = re.compile(r"(weight|input|output)_(global_)?scale(_2|_inv)?$|\.[kv]_scale$")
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
_WEIGHTS_IN_A_CPUS_CACHE = 1 << 18
_WEIGHTS_THAT_FILL_A_GPU = 1 << 26


def check_values(
    contents: ExportContents, device: torch.device, workers: Workers = ALONE
) -> tuple[list[Problem], dict[str, float]]:
    """Reads all of the export's tensors and returns the faults in their values. The workers take its blocks in turn.

    Also returns the relative error of each layer whose weights can be compared with the source's.
    The quantized layers go to `device` one at a time, and it is waited for twice in a block. The other tensors are
    only scanned, which takes no longer than sending them would.
    """
    quantized = {layer.name: layer for layer in contents.quantized}
    mine: list[Problem] = []
    my_errors: dict[str, float] = {}
    for modules in workers.share_of(_by_block(contents.modules)):
        mine += _block_faults(contents, quantized, modules, device, my_errors)
        return_freed_memory()
    mine += _changed_tensors(contents, workers)

    faults = []
    errors: dict[str, float] = {}
    for their_faults, their_errors in workers.from_all((mine, my_errors)):
        faults += their_faults
        errors |= their_errors
    return faults, {name: errors[name] for name in quantized if name in errors}


def _block_faults(
    contents: ExportContents,
    quantized: Mapping[str, Quantized],
    modules: list[str],
    device: torch.device,
    errors: dict[str, float],
) -> Iterator[Problem]:
    values = read_tensors(contents.export, _tensor_names(contents, modules))
    with_bad_scales = set()
    for fault in _scale_faults(contents, quantized, values, device):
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
    yield from _weight_faults(contents, layers, values, device, errors)


def _tensor_names(contents: ExportContents, modules: list[str]) -> list[str]:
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
    contents: ExportContents,
    quantized: Mapping[str, Quantized],
    values: Mapping[str, torch.Tensor],
    device: torch.device,
) -> Iterator[Problem]:
    extremes = {}
    for name, stored in values.items():
        if not _SCALE.search(name) or (contents.source and name in contents.source.tensors):
            continue
        layer = quantized.get(name.rpartition(".")[0])
        encoding = "e8m0"
        if layer and layer.scheme:
            encoding = layer.scheme.scale
        extremes[name] = torch.stack(decode_scale(_sent(stored, device), encoding).aminmax())

    for name, (low, high) in _as_numbers(extremes).items():
        stored = values[name]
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
        elif low == high == 1 and not _scales_only_zeros(name, values):
            fix = "Quantize again, with calibration text that reaches this layer."
            yield Problem(name, "This scale is 1.0, the default: it was never calibrated.", fix)


def _scales_only_zeros(name: str, values: Mapping[str, torch.Tensor]) -> bool:
    """Over weights that are all zero, the default scale is as right as any."""
    module, _, suffix = name.rpartition(".")
    codes = [values[f"{module}.{key}"] for key in CODES if f"{module}.{key}" in values]
    return suffix.startswith("weight") and bool(codes) and not codes[0].view(torch.uint8).any()


def _weight_faults(
    contents: ExportContents,
    layers: list[Quantized],
    values: Mapping[str, torch.Tensor],
    device: torch.device,
    errors: dict[str, float],
) -> Iterator[Problem]:
    """Also records each layer's relative error in `errors`."""
    declared = contents.declared
    source = contents.source
    if declared.rotated or contents.shared_rotations:
        source = None
    originals = {}
    if source:
        originals = read_tensors(source, {layer.source.tensor for layer in layers if layer.source})

    largest = _largest_under_shared_scales(layers, originals)
    measures = {}
    compared = {}
    for layer in layers:
        weights = _decoded(declared, layer, values, device)
        if weights is None or layer.scheme is None:
            continue
        comparison = weights.new_zeros(3)
        if source and layer.source:
            original = _sent(weight_of(layer.source, originals), device)
            if declared.rescaled:
                original = _rescaled_like(weights, original)
            comparison = _compare(layer.scheme, weights, original, largest.get(layer.source, 0))
            compared[layer.codes] = layer.name
        measures[layer.codes] = torch.cat([weights.sum()[None], comparison]).double()

    for name, (total, squared_error, squared_source, beyond_rounding) in _as_numbers(measures).items():
        if not math.isfinite(total):
            yield Problem(name, "It holds NaN or infinite weights.", REQUANTIZE)
        elif name in compared:
            error = math.sqrt(squared_error / (squared_source or 1))
            errors[compared[name]] = error
            if declared.algorithms:
                is_too_far = error > _MOST_ERROR_WITH_FEEDBACK
            else:
                is_too_far = beyond_rounding > 0
            if is_too_far:
                message = f"It is further from the source than rounding explains (relative error {error:.2f})."
                yield Problem(name, message, "Check that this is its source, or quantize again.")


def _largest_under_shared_scales(layers: list[Quantized], originals: Mapping[str, torch.Tensor]) -> dict[Layer, float]:
    """A layer that may share its scale is rounded as coarsely as the largest weight of its group makes it."""
    schemes = {layer.source: str(name_of(layer.scheme)) for layer in layers if layer.source and originals}
    largest: dict[Layer, float] = {}
    for group in sharing_a_scale(schemes):
        extremes = [abs(float(extreme)) for layer in group for extreme in weight_of(layer, originals).aminmax()]
        largest |= dict.fromkeys(group, max(extremes))
    return largest


def _decoded(
    declared: Declared, layer: Quantized, values: Mapping[str, torch.Tensor], device: torch.device
) -> torch.Tensor | None:
    """The layer's weights on the device, with any rotation undone. None if another check has a fault for it."""
    if layer.scheme is None or any(layout_faults(declared, layer)):
        return None
    stored = {suffix: _sent(values[f"{layer.name}.{suffix}"], device) for suffix in layer.tensors}
    weights = declared.dequantize(layer.scheme, stored)
    if INPUT_ROTATION not in stored:
        return weights
    rotation = values[f"{layer.name}.{INPUT_ROTATION}"]
    if not hadamard.is_sylvester(rotation) or weights.shape[1] % len(rotation):
        return None
    return hadamard.rotate(weights, stored[INPUT_ROTATION])


def _rescaled_like(weights: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Smoothing gives each row and column a factor that the export does not record, so their norms are matched."""
    scaled = source.to(torch.float32, copy=True)
    for axis in (0, 1, 0, 1):
        export_norms = torch.linalg.vector_norm(weights, dim=axis, keepdim=True)
        source_norms = torch.linalg.vector_norm(scaled, dim=axis, keepdim=True)
        factors = (export_norms / source_norms).nan_to_num_(1, 1)
        # Weights that are all zero would match any source.
        scaled *= torch.where(export_norms.any(), factors, 1)
    return scaled


def _compare(scheme: Scheme, weights: torch.Tensor, source: torch.Tensor, largest_in_group: float) -> torch.Tensor:
    """Three sums: the squared error, the squared source, and the groups with a weight beyond rounding's reach."""
    of_itself, of_largest = _ROUNDING[scheme.weights]
    if scheme.has_fp8_groups and scheme.scale == "e8m0":
        of_itself = _MOST_CLIPPED_IN_MXFP8
    low, high = source.aminmax()
    largest = torch.maximum(-low, high).float().clamp(min=largest_in_group)
    # Scales have a limited range too, which costs the smallest groups their precision.
    least_underflow = 2**-16 if scheme.scale == "e5m3" else 2**-23
    underflow = (largest * 2e-5).clamp(min=least_underflow)

    width = source.shape[1]
    if scheme.per == "group" and scheme.group_size:
        width = scheme.group_size
    weights_in_a_chunk = _WEIGHTS_IN_A_CPUS_CACHE if weights.is_cpu else _WEIGHTS_THAT_FILL_A_GPU
    groups_in_a_chunk = max(1, weights_in_a_chunk // width)
    export_chunks = weights.view(-1, width).split(groups_in_a_chunk)
    source_chunks = source.reshape(-1, width).split(groups_in_a_chunk)
    sums = weights.new_zeros(3, dtype=torch.float64)
    for export_chunk, source_chunk in zip(export_chunks, source_chunks, strict=True):
        original = source_chunk.to(torch.float32, copy=True)
        error = (export_chunk - original).abs_()
        size = original.abs_()
        squared_error = error.flatten() @ error.flatten()
        squared_source = size.flatten() @ size.flatten()
        largest_under_scale = largest if scheme.per in ("tensor", "block") else size.amax(1)
        allowed = of_largest * largest_under_scale + underflow
        worst = error.sub_(size, alpha=of_itself).amax(1)
        sums += torch.stack([squared_error, squared_source, (worst > allowed).sum(dtype=torch.float32)])
    return sums


def _changed_tensors(contents: ExportContents, workers: Workers) -> Iterator[Problem]:
    source = contents.source
    declared = contents.declared
    if source is None:
        return
    quantized = {layer.codes for layer in contents.quantized}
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


def _sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _as_numbers(rows: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
    """A GPU is waited for once for all the rows."""
    if not rows:
        return {}
    return dict(zip(rows, torch.stack(list(rows.values())).tolist(), strict=True))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
