"""Where the work is done, which need not be where the model will be served, and what those devices can do."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import torch

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.memory import available_memory
from hyperquant.planning.machine import matching_profile, unused_drivers

CPU = torch.device("cpu")
Key = TypeVar("Key")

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
        return {"device_map": "auto", "max_memory": {**room, "cpu": available_memory()}}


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


def as_numbers(rows: Mapping[Key, torch.Tensor]) -> dict[Key, list[float]]:
    """Returns rows of one length as lists. A GPU is waited for once for all of them."""
    numbers: dict[Key, list[float]] = {}
    for device in {row.device for row in rows.values()}:
        here = {key: row for key, row in rows.items() if row.device == device}
        numbers |= zip(here, torch.stack(list(here.values())).tolist(), strict=True)
    return {key: numbers[key] for key in rows}


def to_bytes(value: Any) -> bytes:
    """Returns tensors, and any plain values around them, as torch saves them."""
    buffer = BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes, device: torch.device = CPU) -> Any:
    """Reads back what `to_bytes` has returned. It runs no code."""
    return torch.load(BytesIO(data), device, weights_only=True)


def missing_gpu_compiler() -> Problem | None:
    """What to install, if torch sees a GPU and finds no nvcc or hipcc for it. Importing Quark would then fail."""
    if not torch.cuda.is_available() or _quark_has_built_kernels():
        return None
    from torch.utils import cpp_extension

    if torch.version.hip:
        compiler = "hipcc"
        home = cpp_extension.ROCM_HOME
        release = ".".join(torch.version.hip.split(".")[:2])
        install = (
            f"Install the HIP SDK of ROCm {release} (`apt install rocm-hip-sdk`), or name its folder in ROCM_HOME."
        )
        hiding = "HIP_VISIBLE_DEVICES"
    elif torch.version.cuda:
        compiler = "nvcc"
        home = cpp_extension.CUDA_HOME
        package = f"cuda-toolkit-{torch.version.cuda.replace('.', '-')}"
        install = f"Install CUDA {torch.version.cuda} (`apt install {package}`), or name its folder in CUDA_HOME."
        hiding = "CUDA_VISIBLE_DEVICES"
    else:
        return None
    if home and Path(home, "bin", compiler).exists():
        return None
    message = f"Where torch sees a GPU, Quark builds its kernels with {compiler}, which was not found."
    return Problem(compiler, message, f"{install} To work on the CPU instead, set {hiding}=-1.")


def _quark_has_built_kernels() -> bool:
    """PyPI's wheel has none, but one that was built for a machine may."""
    quark = find_spec("quark")
    if quark is None or quark.origin is None:
        return False
    return any(Path(quark.origin).parent.glob("torch/kernel/hw_emulation/**/*.so"))
