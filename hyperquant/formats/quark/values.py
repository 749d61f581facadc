"""The export's numbers are sound: usable scales, untouched exclusions, weights near the source's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.core.errors import Problem
from hyperquant.core.memory import return_freed_memory
from hyperquant.formats.quark.contents import Contents, Quantized
from hyperquant.formats.quark.structure import REQUANTIZE, layout_faults
from hyperquant.runtime.reader import read_tensors, weight_of
from hyperquant.schemes.dequantize import decode_scale, dequantize

_SCALE = re.compile(r"(weight|input|output)_scale(_2)?$")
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
# GPTQ and its kin move weights on purpose, so only the whole layer is judged. Unrelated weights score 1.4.
_MOST_ERROR_WITH_FEEDBACK = 0.8
_CHUNK = 1 << 18


def check_values(contents: Contents) -> tuple[list[Problem], dict[str, float]]:
    faults: list[Problem] = []
    errors: dict[str, float] = {}
    quantized = {layer.name: layer for layer in contents.quantized}
    for modules in _by_block(contents.modules):
        names = [f"{module}.{suffix}".lstrip(".") for module in modules for suffix in contents.modules[module]]
        values = read_tensors(contents.export, names)
        unsound = list(_scale_faults(contents, quantized, values))
        faults += unsound
        suspects = {fault.where.rpartition(".")[0] for fault in unsound}
        layers = [quantized[m] for m in modules if m in quantized and m not in suspects]
        faults += _weight_faults(contents, layers, values, errors)
        return_freed_memory()
    faults += _changed_tensors(contents)
    return faults, errors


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
        scheme = layer.scheme if layer else None
        low, high = (float(end) for end in decode_scale(stored, scheme.scale if scheme else "e8m0").aminmax())
        # On gfx942 the engines double FP8 scales, in the type that they are stored in.
        limit = torch.finfo(stored.dtype).max / 2 if stored.element_size() > 1 else math.inf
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
    declared = contents.declared
    source = None if declared.rotated else contents.source
    originals = read_tensors(source, {q.source.tensor for q in layers if q.source}) if source else {}
    for layer in layers:
        if layer.scheme is None or any(layout_faults(layer)):
            continue
        stored = {suffix: values[f"{layer.name}.{suffix}"] for suffix in layer.tensors}
        weights = dequantize(layer.scheme, stored, declared.packing)
        if not weights.sum().isfinite():
            yield Problem(f"{layer.name}.weight", "It holds NaN or infinite weights.", REQUANTIZE)
        elif source and layer.source:
            original = weight_of(layer.source, originals)
            original = _rescaled_like(weights, original) if declared.rescaled else original
            error, strays = _compare(layer.scheme, weights, original)
            errors[layer.name] = error
            if error > _MOST_ERROR_WITH_FEEDBACK if declared.algorithms else strays:
                message = f"It is further from the source than rounding explains (relative error {error:.2f})."
                yield Problem(f"{layer.name}.weight", message, "Check that this is its source, or quantize again.")


def _rescaled_like(weights: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Smoothing gives each row and column a factor that the export does not record, so their norms are matched."""
    scaled = source.to(torch.float32, copy=True)
    for axis in (0, 1, 0, 1) if weights.any() else ():
        ours, theirs = (torch.linalg.vector_norm(part, dim=axis, keepdim=True) for part in (weights, scaled))
        scaled *= (ours / theirs).nan_to_num_(1, 1)
    return scaled


def _compare(scheme: Scheme, weights: torch.Tensor, source: torch.Tensor) -> tuple[float, bool]:
    """The relative error, and whether any weight moved further than rounding can move it."""
    of_itself, of_largest = _ROUNDING[scheme.weights]
    largest = max(abs(float(end)) for end in source.aminmax())
    # Scales have a limited range too, which costs the smallest groups their precision.
    underflow = max(largest * 2e-5, 2**-16 if scheme.scale == "e5m3" else 2**-23)
    width = scheme.group_size or source.shape[1]
    step = max(1, _CHUNK // width)
    squared_error = squared_source = 0.0
    strays = False
    for ours, theirs in zip(weights.view(-1, width).split(step), source.reshape(-1, width).split(step), strict=True):
        size = theirs.to(torch.float32, copy=True)
        error = (ours - size).abs_()
        size.abs_()
        squared_error += float(error.flatten() @ error.flatten())
        squared_source += float(size.flatten() @ size.flatten())
        allowed = of_largest * (largest if scheme.per == "tensor" else size.amax(1)) + underflow
        strays |= bool((error.sub_(size, alpha=of_itself).amax(1) > allowed).any())
    return math.sqrt(squared_error / (squared_source or 1)), strays


def _changed_tensors(contents: Contents) -> Iterator[Problem]:
    source, declared = contents.source, contents.declared
    if source is None:
        return
    quantized = {f"{layer.name}.weight" for layer in contents.quantized}
    kept = {name: twin for name in source.tensors if (twin := contents.counterpart(name)) and twin not in quantized}
    for names in _by_block(kept):
        before, after = (
            read_tensors(source, names),
            read_tensors(contents.export, map(kept.__getitem__, names)),
        )
        for name in names:
            old, new = before[name], after[kept[name]]
            # Smoothing moves factors into norms and biases; a rotation reaches every matrix too.
            if old.shape == new.shape and (declared.rotated or (declared.rescaled and old.dim() == 1)):
                if not new.isfinite().all():
                    yield Problem(kept[name], "It holds NaN or infinite values.", REQUANTIZE)
            elif (old.dtype, old.shape) != (new.dtype, new.shape) or not torch.equal(_bytes(old), _bytes(new)):
                yield Problem(kept[name], "It is not quantized, yet it differs from the source's.", REQUANTIZE)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
