"""What can be said of this machine's own GPUs without torch."""

import os
import re
from pathlib import Path

from hyperquant.config import catalog

DRIVERS = {"rocm": ("ROCm", Path("/dev/kfd")), "cuda": ("CUDA", Path("/dev/nvidiactl"))}
"""For each build of torch: its title, and the file that shows its driver to be there."""
_DRIVER_OF_WSL = Path("/dev/dxg")

CHOOSING_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""The variables with which a process is given some of the GPUs."""
HIDING_VARIABLES = (*CHOOSING_VARIABLES, "ROCR_VISIBLE_DEVICES")
"""Those, and ROCm's lower one. The others count among the GPUs that it leaves, so its ids cannot be passed to them."""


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
    titles = []
    for key, (title, device_file) in DRIVERS.items():
        if device_file.exists() and not builds[key]:
            titles.append(title)
    return titles


def matching_profile(name: str, arch: str, memory_bytes: int) -> str | None:
    """Returns the profile that the GPU is named for, or else the one of its architecture nearest in memory."""
    plain_name = re.sub(r"\W", "", name.lower())
    same_arch = []
    same_name = []
    for profile in catalog.gpus():
        if profile.arch == arch:
            same_arch.append(profile)
            if profile.name in plain_name:
                same_name.append(profile)
    candidates = same_name or same_arch
    if not candidates:
        return None
    memory_gib = memory_bytes / 2**30
    nearest = min(candidates, key=lambda profile: abs((profile.memory_gb or 0) - memory_gib))
    return nearest.name
