"""Where the work is done, which need not be where the model will be served."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch.nn import functional

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.planning.local_gpus import matching_profile, unused_drivers

_FEW_ROWS = 64
_SHARE_FOR_WEIGHTS = 0.9


@dataclass(frozen=True)
class Devices:
    """The CPU, or one or more GPUs."""

    all: tuple[torch.device, ...]

    @property
    def first(self) -> torch.device:
        """Work that goes a block at a time needs only this one."""
        return self.all[0]

    @property
    def name(self) -> str:
        """Results differ a little from one kind of device to another."""
        if self.first.type == "cpu":
            return "cpu"
        return torch.cuda.get_device_name(self.first)

    def profile(self) -> catalog.Gpu | None:
        """The profile that describes these GPUs, or None for the CPU and for a GPU that has none."""
        if self.first.type != "cuda":
            return None
        found = torch.cuda.get_device_properties(self.first)
        arch = f"sm{found.major}{found.minor}"
        if torch.version.hip:
            arch = found.gcnArchName.partition(":")[0]
        name = matching_profile(found.name, arch, found.total_memory)
        for gpu in catalog.gpus():
            if gpu.name == name:
                return gpu.model_copy(update={"memory_gb": found.total_memory / 2**30, "reserved_share": 0})
        return None

    def memory_bytes(self) -> int:
        """The memory of the smallest of these GPUs."""
        return min(torch.cuda.mem_get_info(gpu)[1] for gpu in self.all)

    def free_bytes(self) -> int:
        """The free memory of all of these GPUs together."""
        return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in self.all)

    def placement(self) -> dict[str, Any]:
        """For work that needs the whole model: spread over the GPUs, with what does not fit in main memory."""
        if self.first.type == "cpu":
            return {"device_map": "cpu"}
        room = {gpu.index: int(torch.cuda.mem_get_info(gpu)[0] * _SHARE_FOR_WEIGHTS) for gpu in self.all}
        return {"device_map": "auto", "max_memory": {**room, "cpu": psutil.virtual_memory().available}}


def choose_devices(wanted: str) -> Devices:
    """The devices that a value of recipe.device means. Raises RequestError if torch does not see them."""
    gpus = tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return Devices((torch.device("cpu"),))
    for gpu in gpus:
        if wanted == str(gpu):
            return Devices((gpu,))
    if gpus and wanted in ("auto", "all"):
        return Devices(gpus)
    message = f"It asks for {wanted}, but torch {torch.__version__} sees {len(gpus)} GPUs."
    raise RequestError(Problem("recipe.device", message, "Use recipe.device=cpu, or install torch for your GPU."))


def unused_gpu_warning(wanted: str) -> str | None:
    """A sentence, if recipe.device=auto means the CPU only because torch is not built for this machine's GPU."""
    drivers = unused_drivers({"rocm": torch.version.hip, "cuda": torch.version.cuda})
    if wanted != "auto" or torch.cuda.device_count() or not drivers:
        return None
    return (
        f"The job runs on the CPU: this machine has a {drivers[0]} driver, but torch {torch.__version__} is not built "
        "for it. Install that build of torch, or set recipe.device=cpu."
    )


def free_gpu_memory() -> None:
    """torch keeps what it has once used, which an engine or one of llama.cpp's programs could then not have."""
    gc.collect()
    torch.cuda.empty_cache()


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
        replacements = patch.multiple(functional, linear=in_few_sizes)
    else:
        replacements = patch.multiple(functional, linear=linear, scaled_dot_product_attention=attention)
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
