"""What can be said of this machine's own GPUs without torch."""

import re
from pathlib import Path

from hyperquant.config import catalog

DRIVERS = {"rocm": ("ROCm", Path("/dev/kfd")), "cuda": ("CUDA", Path("/dev/nvidiactl"))}
"""For each build of torch: its title, and the file that shows its driver to be there."""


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
