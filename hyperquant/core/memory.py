"""Tunes glibc's allocator for work that goes a block at a time. Other C libraries are left as they are."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """By default most of a temporary tensor's cost is the system zeroing fresh pages for it."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 256 << 20)


def return_freed_memory() -> None:
    """glibc keeps a dropped block's pages if any small object lies above them, so memory would grow with depth."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
