"""What rounding would do to a tensor, near enough to rank schemes and much faster than Quark's quantizers."""

import torch

from hyperquant.config import catalog
from hyperquant.formats.gguf.layout import bits_of
from hyperquant.quantize.grids import rounding_to
from hyperquant.schemes.dequantize import magnitudes

_HALF_RANGES = {"int8": 127.5, "int4": 7.5, "fp8_e4m3": 448}
_GGUF_BLOCK = 32


def squared_weight_error(weight: torch.Tensor, name: str) -> torch.Tensor:
    """`name` is one of Quark's schemes, or a GGUF tensor type."""
    if scheme := catalog.schemes().get(name):
        width = weight.numel() if scheme.per == "tensor" else scheme.group_size or weight.shape[1]
        return _error(weight, scheme.weights, width, scheme.scale == "e8m0").square_()
    # Nothing in Python rounds to llama.cpp's K types. Each bit quarters their error, and half a bit goes to scales.
    blocks = weight.view(-1, _GGUF_BLOCK if weight.shape[1] % _GGUF_BLOCK == 0 else weight.shape[1])
    share: float = 1.5 * 4.0 ** (0.5 - bits_of(name)) * (bits_of(name) < 16)
    return (share * blocks.square().mean(1, keepdim=True)).expand_as(blocks).reshape_as(weight)


def activation_format(name: str) -> tuple[str, int | None, bool] | None:
    """Their type, the values under one scale (None for a token's), and whether that scale is a power of 2."""
    scheme = catalog.schemes().get(name)
    if scheme is None or scheme.activations is None:
        return None
    if scheme.activations in ("int8", "fp8_e4m3"):
        return scheme.activations, 0 if scheme.static and scheme.activations == "int8" else None, False
    return scheme.activations, scheme.group_size, scheme.scale == "e8m0"


def input_error(tokens: torch.Tensor, kind: str, width: int | None, in_powers: bool) -> torch.Tensor:
    """A width of 0 means one scale for all tokens."""
    return _error(tokens, kind, tokens.shape[1] if width is None else width or tokens.numel(), in_powers)


def _error(values: torch.Tensor, kind: str, width: int, in_powers: bool) -> torch.Tensor:
    groups, zero = values.reshape(-1, width), torch.zeros((), device=values.device)
    if kind == "uint4":
        low = groups.amin(1, keepdim=True).clamp(max=0)
        scale = ((groups.amax(1, keepdim=True).clamp(min=0) - low) / 15).clamp(min=1e-30)
        zero = (-low / scale).round()
    else:
        largest = _HALF_RANGES.get(kind) or float(magnitudes(kind)[-1])
        scale = (groups.abs().amax(1, keepdim=True) / largest).clamp(min=1e-30)
        # As OCP's rule does, this lets the largest value overshoot a little.
        scale = (scale * 6 / 7).log2().ceil().exp2() if in_powers else scale
    rounded = rounding_to(kind)(torch.addcdiv(zero, groups, scale)).sub_(zero).mul_(scale)
    return rounded.sub_(groups).view_as(values)
