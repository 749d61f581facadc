"""The second moments of a block's layer inputs, from one pass. Layers that read one tensor share theirs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hyperquant.core.errors import Problem, RunError
from hyperquant.runtime.cpu_products import padded_for_a_cpu

_FIRST_TOKEN_WEIGHT = 4
_LEAST_NORM = 0.25
_NARROWEST_HALF = 384
_MORE_DAMPING = (0.1, 1, 10)


def observe_moments(linears: Iterable[Any], run_block: Callable[[], None], whole: bool) -> dict[Any, torch.Tensor]:
    """A weighted XᵀX for each layer that saw a token or, unless `whole`, its diagonal."""
    moments: dict[Any, torch.Tensor] = {}
    last_input = last_reader = None

    def note_input(linear: Any, args: tuple[torch.Tensor]) -> None:
        nonlocal last_input, last_reader
        if args[0] is last_input:
            moments[linear] = moments[last_reader]
            return
        last_input, last_reader = args[0], linear
        moments[linear] = with_tokens(moments.get(linear), last_input, whole)

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(note_input))
        run_block()
    return moments


def with_tokens(moment: torch.Tensor | None, inputs: torch.Tensor, whole: bool) -> torch.Tensor:
    """Adds a batch's inputs to a moment, or starts one. A usual token adds 1 to the sum of its diagonal."""
    tokens = _weighted(inputs)
    if moment is None:
        moment = tokens.new_zeros((tokens.shape[1],) * (2 if whole else 1))
    if whole:
        add_outer_products(moment, tokens)
    else:
        moment += tokens.square_().sum(0)
    return moment


def diagonal_of(moment: torch.Tensor) -> torch.Tensor:
    """A view of each channel's power, in a moment that is either whole or only that."""
    return moment.diagonal() if moment.dim() == 2 else moment


def divide_inputs(moment: torch.Tensor, factors: torch.Tensor) -> None:
    """Makes it the moment of inputs whose channels have been divided by these factors."""
    factors = factors.float()
    moment.div_(torch.outer(factors, factors) if moment.dim() == 2 else factors.square())


def add_outer_products(total: torch.Tensor, tokens: torch.Tensor) -> None:
    """Adds XᵀX to a matrix in FP32.

    The tokens came from 16 bits, so they are multiplied in 16 bits, where the hardware can. The sums are in FP32.
    """
    tokens = tokens.bfloat16()
    if not _multiplies_bf16_into_fp32(tokens.device):
        tokens = tokens.float()
    with products_in_fewer_bits():
        _add_by_halves(total, padded_for_a_cpu(tokens))


@contextmanager
def products_in_fewer_bits() -> Iterator[None]:
    """Lets the hardware round the factors of FP32 products, to BF16 on a CPU and TF32 on a GPU. It sums in FP32."""
    on_cpu: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    on_gpu = torch.backends.cuda.matmul
    usual = on_cpu.fp32_precision, on_gpu.fp32_precision
    on_cpu.fp32_precision, on_gpu.fp32_precision = "bf16", "tf32"
    try:
        yield
    finally:
        on_cpu.fp32_precision, on_gpu.fp32_precision = usual


def cholesky(matrices: torch.Tensor) -> torch.Tensor:
    """The lower factor of each matrix. Rounding can leave one indefinite, and that one is damped until it is not."""
    lower, failures = torch.linalg.cholesky_ex(matrices)
    for damping in _MORE_DAMPING:
        if not failures.any():
            break
        matrices = matrices.clone()
        diagonals = matrices.diagonal(0, -2, -1)
        diagonals += damping * diagonals.abs().mean(-1, keepdim=True) * (failures != 0)[..., None]
        lower, failures = torch.linalg.cholesky_ex(matrices)
    else:
        if failures.any():
            message = "The statistics of a layer's inputs cannot be factored, however much they are damped."
            raise RunError(Problem("recipe.algorithm", message, "Calibrate on other text, or set it to null."))
    factor: torch.Tensor = lower
    return factor


def _multiplies_bf16_into_fp32(device: torch.device) -> bool:
    # Some ROCm builds of torch 2.9 refuse such a product.
    is_refused = torch.version.hip and torch.__version__ < "2.10"
    return device.type == "cuda" and not is_refused and torch.cuda.get_device_capability(device) >= (8, 0)


def _add_by_halves(total: torch.Tensor, tokens: torch.Tensor) -> None:
    """XᵀX is symmetric, so of a wide one's two off-diagonal blocks only one is computed."""
    half = len(total) // 2
    if half < _NARROWEST_HALF:
        total += _product(tokens.T, tokens)
        return
    left, right = tokens[:, :half], tokens[:, half:]
    _add_by_halves(total[:half, :half], left)
    _add_by_halves(total[half:, half:], right)
    crossed = _product(left.T, right)
    total[:half, half:] += crossed
    total[half:, :half] += crossed.T


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)


def _weighted(inputs: torch.Tensor) -> torch.Tensor:
    """Tokens count alike, or one with massive activations would drown all others.

    A sample's first token counts more. Every later token attends to it, and 4-bit models that get it wrong collapse.
    """
    tokens = inputs.to(torch.float32, copy=True)
    norms = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True)
    weights = 1 / norms.clamp(min=_LEAST_NORM * norms.median() + 1e-12)
    # An expert's tokens come without their positions.
    if inputs.dim() == 3:
        weights[:, 0] *= _FIRST_TOKEN_WEIGHT
    return tokens.mul_(weights).flatten(0, -2)
