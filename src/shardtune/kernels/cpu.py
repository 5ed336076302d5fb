"""Everything that is tuned for CPUs: block sizes, back ends and the heap."""

import ctypes
import functools
import os
import platform
from typing import NamedTuple

import psutil
import torch
from torch import Tensor


class BlockSizes(NamedTuple):
    """How many elements a kernel takes at a time."""

    eager_kernel: int
    attention_scores: int
    logits: int
    expert_weights: int
    scan_states: int
    # The tokens of one chunk of a recurrent layer's scan.
    scan_chunk: int


# A CPU's blocks should stay in its cache. A GPU's should be large enough to hide the launches.
_CPU_BLOCKS = BlockSizes(
    eager_kernel=2**18, attention_scores=2**21, logits=2**23, expert_weights=2**21, scan_states=2**22, scan_chunk=64
)
_GPU_BLOCKS = BlockSizes(
    eager_kernel=2**23, attention_scores=2**26, logits=2**26, expert_weights=2**25, scan_states=2**25, scan_chunk=64
)
# A CPU decodes this much of a weight at a time, so that it stays in the cache and reuses the last tile's pages.
TILE_BYTES = 2**23

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
MOST_IDLE_BYTES = 640 * 2**20
_SHORT_PACK_TOKENS = 256
_process = functools.cache(psutil.Process)
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Heap(NamedTuple):
    """How much freed memory a rank keeps for reuse."""

    # Larger blocks go back to the system when they are freed. Before 2.35, glibc refuses a limit above 32 MiB.
    largest_block: int
    most_idle: int


_ROOMY_HEAP = Heap(largest_block=2**27, most_idle=MOST_IDLE_BYTES)
_TIGHT_HEAP = Heap(largest_block=2 * TILE_BYTES, most_idle=32 * 2**20)


def heap_for(is_sharded: bool, pack_tokens: int) -> Heap:
    """Return the heap for a run.

    A short pack's activations are small, so the large blocks are gathered layers and slabs of the vocabulary. Keeping
    those would leave holes of their sizes, and cost a sharded rank as much as its share of the weights.
    """
    return _TIGHT_HEAP if is_sharded and pack_tokens <= _SHORT_PACK_TOKENS else _ROOMY_HEAP


def block_sizes(tensor: Tensor) -> BlockSizes:
    """Return the block sizes for the device that `tensor` is on."""
    return _CPU_BLOCKS if tensor.is_cpu else _GPU_BLOCKS


def prefers_onednn(left: Tensor) -> bool:
    """Return whether to multiply `left` through oneDNN.

    PyTorch gives fp32 to MKL, which leaves AVX-512 unused on AMD processors and runs at half oneDNN's rate.
    """
    return _HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32


def prefers_tiles(query: Tensor) -> bool:
    """Return whether attention is faster in tiles. A CPU's fused kernel is slow in bf16, above all going backward."""
    return query.is_cpu and query.dtype == torch.bfloat16


def tune_host_memory(reuse: bool = True, heap: Heap = _ROOMY_HEAP) -> None:
    """Limit oneDNN's caches, and with `reuse` make glibc keep freed blocks. Call it before the first matmul.

    Without `reuse`, a rank is slower and holds a few hundred MiB less.
    """
    # oneDNN keeps over a megabyte for each matmul shape, and each pack brings new shapes. A step uses under 100.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # Otherwise glibc returns activations to the system after each step, and the next step faults every page in.
    if _LIBC:
        for size in (min(2**25, heap.largest_block), heap.largest_block) if reuse else [2**20]:
            _LIBC.mallopt(_MMAP_THRESHOLD, size)
        if reuse:
            _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


class HeapLimit:
    """Returns the heap's free pages once the process outgrows the most that it has needed by `most_idle` bytes.

    glibc often cannot put an aligned block where one of that size was freed, so the heap would grow with every layer.
    """

    def __init__(self, most_idle: int = MOST_IDLE_BYTES) -> None:
        self._most_idle, self._most_needed = most_idle, 0

    def __call__(self) -> None:
        if _LIBC and resident_bytes() > self._most_needed + self._most_idle:
            _LIBC.malloc_trim(0)
            self._most_needed = max(self._most_needed, resident_bytes())


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss
