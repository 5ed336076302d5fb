"""How one model's kernels run. Each model has its own settings, so a student and a teacher can differ."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KernelSettings:
    # Run element-wise work through `torch.compile`. Eager and compiled code differ in the last bits.
    compiled: bool = False
    # An 8-bit type in which to multiply by frozen weights, in place of the input's own.
    matmul_dtype: torch.dtype | None = None


EAGER = KernelSettings()
