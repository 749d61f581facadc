"""The export's numbers are sound: usable scales, untouched exclusions, weights near the source's."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import chain

import torch

from hyperquant.config.catalog import Engine, Scheme, name_of
from hyperquant.core.errors import Problem, some
from hyperquant.core.memory import return_freed_memory
from hyperquant.formats.checks.contents import ExportContents, Quantized
from hyperquant.formats.checks.structure import layout_faults
from hyperquant.formats.findings import REQUANTIZE, Verification
from hyperquant.formats.quantization_config import CODES, QuantizationConfig
from hyperquant.model.layer import Layer
from hyperquant.model.names import norm_tensor
from hyperquant.model.storage import INPUT_ROTATION, sharing_a_scale
from hyperquant.runtime.devices import as_numbers
from hyperquant.runtime.reader import Values, extremes_of, is_sound, read_tensors, weight_of
from hyperquant.schemes import hadamard
from hyperquant.schemes.dequantize import decode_scale, dequantize_rows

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


def check_values(contents: ExportContents, device: torch.device) -> Verification:
    """Reads the export and its source from the disk, a block at a time, and checks each as `check_piece` does."""
    source, declared = contents.source, contents.declared
    in_source = defaultdict(list)
    for name in source.tensors if source else ():
        in_source[contents.counterpart(name)].append(name)
    layers = {layer.codes: layer.source for layer in contents.quantized}
    # Reading a block at a time keeps memory flat.
    blocks = defaultdict(list)
    for name in contents.export.tensors:
        blocks[re.sub(r"(?<=\d)\..*", "", name)].append(name)

    found = Verification((), {})
    for names in blocks.values():
        originals = {}
        if source:
            originals = read_tensors(source, [old for name in names if name not in layers for old in in_source[name]])
        if source and not declared.rotated:
            matrices = {layer.tensor: None for name in names if (layer := layers.get(name))}
            originals |= read_tensors(source, matrices, device)
        found += check_piece(contents, read_tensors(contents.export, names), originals, device)
        return_freed_memory()
    return found


def check_piece(contents: ExportContents, values: Values, originals: Values, device: torch.device) -> Verification:
    """Returns the faults in the `values` of some of the export's modules, given the source's tensors for them.

    Also returns the relative error of each layer whose weights can be compared with the source's. The quantized
    layers are decoded on `device`, which is waited for a few times for all of them.
    """
    modules = {name.rpartition(".")[0] for name in values}
    quantized = {layer.name: layer for layer in contents.quantized if layer.name in modules}
    faults = list(_scale_faults(contents, quantized, values, device))
    with_bad_scales = {fault.where.rpartition(".")[0] for fault in faults}

    # A job hands on the source's own tensors, which have been checked as such.
    plain = {
        name: value
        for name, value in values.items()
        if name.removesuffix(".weight") not in quantized
        and not _SCALE.search(name)
        and value is not originals.get(name)
    }
    for name, extremes in extremes_of(plain).items():
        if not is_sound(values[name], extremes):
            faults.append(Problem(name, "It holds NaN or infinite values.", REQUANTIZE))

    layers = [layer for name, layer in quantized.items() if name not in with_bad_scales]
    weights = _check_weights(contents, layers, values, originals, device)
    changed = _changed_tensors(contents, {layer.codes for layer in quantized.values()}, values, originals)
    return Verification((*faults, *weights.faults, *changed), weights.layer_errors)


def unshared_scales(contents: ExportContents, engine: Engine, but_not: Container[Layer] = ()) -> Iterator[Problem]:
    """Yields a fault if NVFP4 layers that the engine runs as one have different second scales. It keeps only one."""
    second_scale = contents.declared.second_scale
    # In int4_fp8 the tensor of that name has a scale for each row, and engines keep them all.
    in_nvfp4 = {layer.name for layer in contents.quantized if layer.scheme and layer.scheme.scale == "e4m3"}
    groups = defaultdict(list)
    for layer in contents.anatomy.layers:
        name = f"{layer.name}.{second_scale}"
        if layer.name in in_nvfp4 and name in contents.export.tensors and layer.fused_matrix and layer not in but_not:
            groups[layer.fused_matrix].append(name)

    # Opening a shard means reading its whole header, so all scales are read at once.
    scales = read_tensors(contents.export, chain.from_iterable(groups.values()))
    unshared: dict[str, list[str]] = defaultdict(list)
    for (title, _), names in groups.items():
        if len({tuple(scales[name].flatten().tolist()) for name in names}) > 1:
            unshared[title] += names
    for title, names in unshared.items():
        message = f"{engine.title} fuses {title} and keeps one {second_scale} for them, but theirs differ."
        yield Problem(some(names, 2), message, "Quantize it again with hyperquant, which gives them one.")


def _scale_faults(
    contents: ExportContents, quantized: dict[str, Quantized], values: Values, device: torch.device
) -> Iterator[Problem]:
    extremes = {}
    for name, stored in values.items():
        if not _SCALE.search(name) or (contents.source and name in contents.source.tensors):
            continue
        layer = quantized.get(name.rpartition(".")[0])
        encoding = layer.scheme.scale if layer and layer.scheme else "e8m0"
        extremes[name] = torch.stack(decode_scale(stored.to(device, non_blocking=True), encoding).aminmax())

    released = contents.source.encoded_weights if contents.source else {}
    for name, (low, high) in as_numbers(extremes).items():
        stored = values[name]
        # On gfx942 the engines double FP8 scales, in the type that they are stored in.
        limit = torch.finfo(stored.dtype).max / 2 if stored.element_size() > 1 else math.inf
        # A small float's scale rounds to zero over a group of weights that are all but zero.
        zero_is_rounding = stored.element_size() == 1 and low == 0 < high
        # A release's own scales may be negative, or 1.0. The comparison of the weights judges those.
        layer = quantized.get(name.rpartition(".")[0])
        is_released = layer and layer.source and layer.source.tensor in released
        if math.isnan(low):
            yield Problem(name, "This scale is NaN.", REQUANTIZE)
        elif high >= limit:
            yield Problem(name, "This scale is infinite, or becomes so when an engine doubles it.", REQUANTIZE)
        elif is_released and name.rpartition(".")[2].startswith("weight"):
            continue
        elif low <= 0 and not zero_is_rounding:
            yield Problem(name, "This scale is zero or negative.", REQUANTIZE)
        elif low == high == 1 and not _scales_only_zeros(name, values):
            fix = "Quantize again, with calibration text that reaches this layer."
            yield Problem(name, "This scale is 1.0, the default: it was never calibrated.", fix)


def _scales_only_zeros(name: str, values: Values) -> bool:
    """Over weights that are all zero, the default scale is as right as any."""
    module, _, suffix = name.rpartition(".")
    codes = [values[f"{module}.{key}"] for key in CODES if f"{module}.{key}" in values]
    return suffix.startswith("weight") and bool(codes) and not codes[0].view(torch.uint8).any()


def _check_weights(
    contents: ExportContents, layers: list[Quantized], values: Values, originals: Values, device: torch.device
) -> Verification:
    declared = contents.declared
    if declared.rotated or contents.shared_rotations:
        originals = {}
    largest = _largest_under_shared_scales(layers, originals)
    measures = {}
    compared = {}
    for layer in layers:
        if layer.scheme is None or not _can_be_decoded(declared, layer, values):
            continue
        stored = {suffix: values[f"{layer.name}.{suffix}"].to(device, non_blocking=True) for suffix in layer.tensors}
        original = None
        if originals and layer.source:
            original = weight_of(layer.source, originals).to(device, non_blocking=True)
            compared[layer.codes] = layer.name
        measures[layer.codes] = _measure(declared, layer, stored, original, largest.get(layer.source))

    faults = []
    errors = {}
    for name, (squared_error, squared_source, beyond_rounding) in as_numbers(measures).items():
        if not math.isfinite(squared_error):
            faults.append(Problem(name, "It holds NaN or infinite weights.", REQUANTIZE))
        elif name in compared:
            errors[compared[name]] = error = math.sqrt(squared_error / (squared_source or 1))
            is_too_far = error > _MOST_ERROR_WITH_FEEDBACK if declared.algorithms else beyond_rounding > 0
            if is_too_far:
                message = f"It is further from the source than rounding explains (relative error {error:.2f})."
                faults.append(Problem(name, message, "Check that this is its source, or quantize again."))
    return Verification(tuple(faults), errors)


def _largest_under_shared_scales(layers: list[Quantized], originals: Values) -> dict[Layer | None, torch.Tensor]:
    """A layer that may share its scale is rounded as coarsely as the largest weight of its group makes it."""
    schemes = {layer.source: str(name_of(layer.scheme)) for layer in layers if layer.source and originals}
    largest: dict[Layer | None, torch.Tensor] = {}
    for group in sharing_a_scale(schemes):
        extremes = [extreme.float() for layer in group for extreme in weight_of(layer, originals).aminmax()]
        largest |= dict.fromkeys(group, torch.stack(extremes).abs().amax())
    return largest


def _can_be_decoded(declared: QuantizationConfig, layer: Quantized, values: Values) -> bool:
    """Another check has a fault for a layer that cannot."""
    rotation = values.get(f"{layer.name}.{INPUT_ROTATION}")
    is_odd = rotation is not None and (not hadamard.is_sylvester(rotation) or layer.shape[1] % len(rotation))
    return not is_odd and not any(layout_faults(declared, layer))


def _measure(
    declared: QuantizationConfig,
    layer: Quantized,
    stored: Values,
    source: torch.Tensor | None,
    largest: torch.Tensor | None,
) -> torch.Tensor:
    """Decodes a layer, and returns the sums of `_compare`. With no source, they only show whether it is finite."""
    scheme = layer.scheme
    assert scheme is not None
    rotation = stored.pop(INPUT_ROTATION, None)
    encoding = declared.encoding(scheme, layer.shape, stored)
    chunks: Iterable[tuple[slice, torch.Tensor]] = dequantize_rows(encoding, stored)
    if rotation is not None:
        chunks = ((rows, hadamard.rotate(chunk, rotation)) for rows, chunk in chunks)
    if source is None:
        return torch.stack([chunk.sum() for _, chunk in chunks]).sum().double().expand(3)
    if declared.rescaled:
        chunks = list(chunks)
        source = _rescaled_like(torch.cat([chunk for _, chunk in chunks]), source)

    if largest is None:
        largest = torch.stack(source.aminmax()).abs().amax()
    largest = largest.to(source.device, torch.float32)
    return torch.stack([_compare(scheme, chunk, source[rows], largest) for rows, chunk in chunks]).double().sum(0)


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


def _compare(scheme: Scheme, weights: torch.Tensor, source: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    """Three sums: the squared error, the squared source, and the groups with a weight beyond rounding's reach.

    The `weights` are overwritten. `largest` is the greatest magnitude in the whole layer, or under its shared scale.
    """
    of_itself, of_largest = _ROUNDING[scheme.weights]
    if scheme.has_fp8_groups and scheme.scale == "e8m0":
        of_itself = _MOST_CLIPPED_IN_MXFP8
    # Scales have a limited range too, which costs the smallest groups their precision.
    least_underflow = 2**-16 if scheme.scale == "e5m3" else 2**-23
    underflow = (largest * 2e-5).clamp(min=least_underflow)

    width = scheme.group_size if scheme.per == "group" and scheme.group_size else source.shape[1]
    original = source.to(torch.float32, copy=True).reshape(-1, width)
    error = weights.reshape(-1, width).sub_(original).abs_()
    size = original.abs_()
    squared_error = error.flatten() @ error.flatten()
    squared_source = size.flatten() @ size.flatten()
    allowed = of_largest * (largest if scheme.per in ("tensor", "block") else size.amax(1)) + underflow
    worst = error.sub_(size, alpha=of_itself).amax(1)
    return torch.stack([squared_error, squared_source, (worst > allowed).sum(dtype=torch.float32)])


def _changed_tensors(contents: ExportContents, codes: set[str], values: Values, originals: Values) -> Iterator[Problem]:
    declared = contents.declared
    norms = _norms_of_routers(contents, originals) if declared.rescaled and not declared.rotated else {}
    offset = contents.source.family.norm_offset if contents.source and contents.source.family else 0
    for name, old in originals.items():
        export_name = contents.counterpart(name)
        if export_name not in values or export_name in codes or (values[export_name] is old and name not in norms):
            continue
        new = values[export_name].to(old.device)
        # Smoothing moves factors into norms and biases; a rotation reaches every matrix too.
        may_differ = declared.rotated or (declared.rescaled and old.dim() == 1)
        if may_differ and old.shape == new.shape:
            continue
        if name in norms and (old.dtype, old.shape) == (new.dtype, new.shape):
            norm = norms[name]
            if not _routes_alike(old, originals[norm], new, values.get(contents.counterpart(norm) or norm), offset):
                message = "This router has not taken the factors that its norm lost, so it chooses other experts."
                yield Problem(export_name, message, REQUANTIZE)
        elif (old.dtype, old.shape) != (new.dtype, new.shape) or not torch.equal(_bytes(old), _bytes(new)):
            yield Problem(export_name, "It is not quantized, yet it differs from the source's.", REQUANTIZE)


def _norms_of_routers(contents: ExportContents, originals: Values) -> dict[str, str]:
    """For each router among these tensors of the source, the weight of the norm that it reads."""
    routers = [layer for layer in contents.layers_in_source if layer.role == "router"]
    norms = {router.tensor: norm_tensor(router.name, router.function.norm) for router in routers}
    return {router: norm for router, norm in norms.items() if norm in originals}


def _routes_alike(
    old: torch.Tensor, old_norm: torch.Tensor, new: torch.Tensor, new_norm: torch.Tensor | None, offset: float
) -> bool:
    """Whether the router's columns have taken the factors that smoothing took from the norm, within 2%."""
    if new_norm is None or new_norm.shape != old_norm.shape:
        return False
    expected = old.float() * (old_norm.to(old.device).float() + offset)
    found = new.float() * (new_norm.to(old.device).float() + offset)
    # A gain that is stored less its offset is only as precise as that offset.
    allowed = 0.02 * expected.abs() + 0.01 * offset * new.abs() + 1e-4 * expected.abs().max()
    return bool(((found - expected).abs() <= allowed).all())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
