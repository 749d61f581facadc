"""Where the work is done, which need not be where the model will be served."""

import gc
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.planning.local_gpus import matching_profile, unused_drivers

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
