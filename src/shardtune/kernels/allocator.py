"""How a run on the CPU uses host memory."""

import ctypes
import functools
import os
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Larger blocks go back to the system when they are freed. Before 2.35, glibc refuses the second size.
_LARGEST_REUSED_BLOCKS = (2**25, 2**27)
MOST_IDLE_BYTES = 640 * 2**20
_process = functools.cache(psutil.Process)
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_host_memory(reuse: bool = True) -> None:
    """Call before the first matmul. Without `reuse`, a rank is slower and holds a few hundred MiB less."""
    # oneDNN keeps over a megabyte for each matmul shape, and each pack brings new shapes. A step uses under 100.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # Otherwise glibc returns activations to the system after each step, and the next step faults every page in.
    if _LIBC:
        for size in _LARGEST_REUSED_BLOCKS if reuse else [2**20]:
            _LIBC.mallopt(_MMAP_THRESHOLD, size)
        if reuse:
            _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


class HeapLimit:
    """Returns the heap's free pages once the process outgrows the most that it has needed by `MOST_IDLE_BYTES`.

    glibc often cannot put an aligned block where one of that size was freed, so the heap would grow with every layer.
    """

    def __init__(self) -> None:
        self._most_needed = 0

    def __call__(self) -> None:
        if _LIBC and resident_bytes() > self._most_needed + MOST_IDLE_BYTES:
            _LIBC.malloc_trim(0)
            self._most_needed = max(self._most_needed, resident_bytes())


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss
