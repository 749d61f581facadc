"""Faster products of 16-bit matrices on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from hyperquant.core.process import replaced

_FEW_ROWS = 64


def padded_for_a_cpu(rows: torch.Tensor) -> torch.Tensor:
    """Adds rows of zeros, up to a round number. oneDNN compiles a kernel for each new size, which is slow."""
    missing = -len(rows) % _FEW_ROWS
    if not rows.is_cpu or missing == 0:
        return rows
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])


@contextmanager
def fast_cpu_linear() -> Iterator[None]:
    """Speeds up a CPU's products of 16-bit matrices.

    A CPU with no instructions for them multiplies in FP32. torch's own fallback also sums in FP32 and rounds once at
    the end, but is several times slower. Any other CPU is given an expert's tokens in one of a few sizes.
    """
    native = functional.linear
    native_attention = functional.scaled_dot_product_attention

    def in_few_sizes(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # Only experts are given their tokens as one matrix.
        if x.dim() != 2 or x.element_size() != 2 or len(x) <= 2:
            return native(x, weight, bias)
        return native(padded_for_a_cpu(x), weight, bias)[: len(x)]

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # For a row or two, widening the weights would cost more than it saves.
        if not x.is_cpu or x.element_size() != 2 or x.numel() <= 2 * x.shape[-1]:
            return native(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1])
        multiply: Any = _WidenedProduct.apply
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            multiply = _widened_product
        result: torch.Tensor = multiply(rows, weight, bias)
        return result.view(*x.shape[:-1], -1)

    def attention(query: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        # Only its backward pass is slow in 16 bits.
        if not (query.is_cpu and query.requires_grad):
            return native_attention(query, *args, **options)
        widened = {name: _in_fp32(value) for name, value in options.items()}
        return native_attention(query.float(), *map(_in_fp32, args), **widened).to(query.dtype)

    if _has_bf16_instructions():
        replacements = replaced(functional, linear=in_few_sizes)
    else:
        replacements = replaced(functional, linear=linear, scaled_dot_product_attention=attention)
    with replacements:
        yield


def _widened_product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.float()
    result = x.new_empty(len(rows), len(weight))
    for piece in _pieces_of(weight, len(rows)):
        if len(rows) <= _FEW_ROWS:
            product = (weight[piece].float() @ rows.T).T
        else:
            product = rows @ weight[piece].float().T
        if bias is not None:
            product += bias[piece]
        result[:, piece] = product
    return result


def _pieces_of(weight: torch.Tensor, rows: int) -> Iterator[slice]:
    """With few rows the time goes to memory, so the weights are widened in pieces that stay in the cache."""
    weights_at_once = 2**20 if rows <= _FEW_ROWS else 2**23
    step = max(1, weights_at_once // weight.shape[1])
    for start in range(0, len(weight), step):
        yield slice(start, start + step)


class _WidenedProduct(torch.autograd.Function):
    """Widens a fixed weight again on the way back. Autograd would keep the FP32 copies, which triples a block."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(weight)
        return _widened_product(x, weight, bias)

    @staticmethod
    def backward(context: Any, after: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        [weight] = context.saved_tensors
        before = after.new_zeros(len(after), weight.shape[1], dtype=torch.float32)
        for piece in _pieces_of(weight, len(after)):
            before += after[:, piece].float() @ weight[piece].float()
        return before.to(after.dtype), None, None


def _has_bf16_instructions() -> bool:
    # oneDNN claims BF16 on any CPU with AVX-512, and emulates it on the older ones.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulated


def _in_fp32(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.float()
    return value
