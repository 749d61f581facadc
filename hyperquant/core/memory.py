"""Says how much main memory a job has, and tunes glibc's allocator for work that goes a block at a time."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

# mallopt's option numbers, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 2**20
_SMALL_PROCESS = 900 * _MIB
# A container's limit, in the second version of cgroups and in the first.
_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def total_memory() -> int:
    """Returns the bytes of the machine's memory or, in a container, of its limit if that is less."""
    sizes = [psutil.virtual_memory().total]
    for file in _LIMITS:
        # With no limit, the file is missing or says "max".
        with suppress(OSError, ValueError):
            sizes.append(int(file.read_text()))
    return int(min(sizes))


def available_memory() -> int:
    """Returns the bytes of memory that this process could still take."""
    return int(min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss))


def reuse_freed_memory() -> None:
    """Make the allocator keep freed memory for the next tensor.

    By default most of a temporary tensor's cost is the system zeroing fresh pages for it.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if set_option:
        set_option(_M_MMAP_THRESHOLD, 32 * _MIB)
        set_option(_M_TRIM_THRESHOLD, 256 * _MIB)


def return_freed_memory() -> None:
    """Hand freed memory back to the system, unless the process is small.

    glibc keeps a dropped block's pages if any small object lies above them, so memory would grow with depth. But
    pages that are handed back must be zeroed again, which is a tenth of a small model's job.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim and psutil.Process().memory_info().rss > _SMALL_PROCESS:
        trim(0)
