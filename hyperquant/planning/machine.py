"""The memory of the machine that makes the export. Its GPUs are found without torch, whose import takes seconds."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from hyperquant.planning.local_gpus import HIDING_VARIABLES, has_driver, visible_ids

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_QUERY = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 10


@dataclass(frozen=True)
class Machine:
    """The memory that a job can use."""

    memory_bytes: int
    uses_gpu: bool
    gpus: tuple[int, ...] = ()
    """The bytes of each GPU that the job would use. It is empty if they are not known."""


def this_machine(device: str) -> Machine:
    """What a job with this `recipe.device` would have here. One that names a GPU is planned for a GPU in any case."""
    memory = psutil.virtual_memory().total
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
