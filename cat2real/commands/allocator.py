"""Settings of glibc's memory allocator, whose defaults slow an encoder down."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel and faults it in again. Keep 1 GB.

    Up to version 2.34 it refuses the first setting, and the second alone would switch off its own tuning.
    """
    trim_threshold, mmap_threshold = -1, -3
    if platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 27):
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def use_one_heap() -> None:
    """glibc gives further threads heaps of their own, from which it hands memory back whatever it has been told.

    That costs an encoder on such a thread a seventh of its speed. Call this before any thread has started.
    """
    arena_max = -8
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(arena_max, 1)
