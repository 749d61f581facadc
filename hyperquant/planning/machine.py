"""The memory and the GPUs of the machine that makes the export, found without torch, whose import takes seconds."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.core.memory import total_memory

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_QUERY = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 10
DRIVERS = {"rocm": ("ROCm", Path("/dev/kfd")), "cuda": ("CUDA", Path("/dev/nvidiactl"))}
"""For each build of torch: its title, and the file that shows its driver to be there."""
_DRIVER_OF_WSL = Path("/dev/dxg")

CHOOSING_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""The variables with which a process is given some of the GPUs."""
HIDING_VARIABLES = (*CHOOSING_VARIABLES, "ROCR_VISIBLE_DEVICES")
"""Those, and ROCm's lower one. The others count among the GPUs that it leaves, so its ids cannot be passed to them."""


@dataclass(frozen=True)
class Machine:
    """The memory that a job can use."""

    memory_bytes: int
    uses_gpu: bool
    gpus: tuple[int, ...] = ()
    """The bytes of each GPU that the job would use. It is empty if they are not known."""


def this_machine(device: str) -> Machine:
    """What a job with this `recipe.device` would have here. One that names a GPU is planned for a GPU in any case."""
    memory = total_memory()
    if device == "cpu" or (device == "auto" and not _has_usable_gpu()):
        return Machine(memory, uses_gpu=False)
    gpus = _visible(_amd_gpus() or _nvidia_gpus())
    if device.startswith("cuda:"):
        index = int(device.removeprefix("cuda:"))
        gpus = gpus[index : index + 1]
    return Machine(memory, uses_gpu=True, gpus=tuple(gpus))


def _has_usable_gpu() -> bool:
    return has_driver() and visible_ids(HIDING_VARIABLES) != [] and not metadata.version("torch").endswith("+cpu")


def _visible(gpus: list[int]) -> list[int]:
    ids = visible_ids(HIDING_VARIABLES)
    if ids is None:
        return gpus
    if all(gpu.isdecimal() and int(gpu) < len(gpus) for gpu in ids):
        return [gpus[int(gpu)] for gpu in ids]
    # An id may be a UUID, or a part of a GPU, whose size is not listed.
    return []


def _amd_gpus() -> list[int]:
    """The driver lists CPUs as nodes too. In a container, the nodes of other people's GPUs cannot be read."""
    gpus = []
    for number in range(len(list(_AMD_NODES.glob("*")))):
        node = _AMD_NODES / str(number)
        with suppress(OSError, KeyError, ValueError):
            if _property(node, "simd_count"):
                gpus.append(_property(node / "mem_banks" / "0", "size_in_bytes"))
    return gpus


def _property(folder: Path, key: str) -> int:
    lines = (folder / "properties").read_text().splitlines()
    return int(dict(line.split() for line in lines)[key])


def _nvidia_gpus() -> list[int]:
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        answer = subprocess.run(_NVIDIA_QUERY, capture_output=True, text=True, check=True, timeout=_QUERY_SECONDS)
        return [int(mebibytes) * 2**20 for mebibytes in answer.stdout.split()]
    return []


def has_driver() -> bool:
    """Whether a GPU's driver is there, whatever torch is built for."""
    return _DRIVER_OF_WSL.exists() or any(device_file.exists() for _, device_file in DRIVERS.values())


def visible_ids(variables: tuple[str, ...]) -> list[str] | None:
    """Returns the GPUs that the first of these variables to be set names, or None if none is set."""
    for variable in variables:
        if variable in os.environ:
            return [gpu for gpu in os.environ[variable].replace(" ", "").split(",") if gpu not in ("", "-1")]
    return None


def unused_drivers(builds: dict[str, str | None]) -> list[str]:
    """Takes torch's versions of "rocm" and "cuda", and returns the titles of the drivers that it is not built for."""
    return [title for key, (title, device_file) in DRIVERS.items() if device_file.exists() and not builds[key]]


def matching_profile(name: str, arch: str, memory_bytes: int) -> str | None:
    """Returns the profile that the GPU is named for, or else the one of its architecture nearest in memory."""
    plain_name = re.sub(r"\W", "", name.lower())
    same_arch = [profile for profile in catalog.gpus() if profile.arch == arch]
    candidates = [profile for profile in same_arch if profile.name in plain_name] or same_arch
    if not candidates:
        return None
    memory_gib = memory_bytes / 2**30
    nearest = min(candidates, key=lambda profile: abs((profile.memory_gb or 0) - memory_gib))
    return nearest.name
