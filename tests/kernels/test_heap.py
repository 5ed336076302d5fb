import torch

from shardtune.kernels.cpu import MOST_IDLE_BYTES, HeapLimit, resident_bytes, tune_host_memory
from tests.support.commands import run_ranks

BLOCK = 2**24


def growth_of_a_heap_with_holes(limited):
    """Each block is too large for the holes before it, which untouched tensors keep apart."""
    tune_host_memory()
    limit, before, most, kept = HeapLimit(), resident_bytes(), 0, []
    for index in range(72):
        block = torch.ones(BLOCK + index * 2**16, dtype=torch.uint8)
        kept.append(torch.empty(len(block) + 2**12, dtype=torch.uint8).untyped_storage())
        del block
        if limited:
            limit()
        most = max(most, resident_bytes() - before)
    return most


def test_a_fragmenting_heap_stays_within_its_limit():
    [free], [limited] = (run_ranks(1, growth_of_a_heap_with_holes, limited) for limited in (False, True))
    assert free > 1.5 * MOST_IDLE_BYTES
    assert limited < MOST_IDLE_BYTES + 3 * BLOCK
