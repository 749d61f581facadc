"""Tunes glibc's allocator for work that goes a block at a time. Other C libraries are left as they are."""

import ctypes

# mallopt's option numbers, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 2**20


def reuse_freed_memory() -> None:
    """Make the allocator keep freed memory for the next tensor.

    By default most of a temporary tensor's cost is the system zeroing fresh pages for it.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if set_option:
        set_option(_M_MMAP_THRESHOLD, 32 * _MIB)
        set_option(_M_TRIM_THRESHOLD, 256 * _MIB)


def return_freed_memory() -> None:
    """Hand freed memory back to the system.

    glibc keeps a dropped block's pages if any small object lies above them, so memory would grow with depth.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)
