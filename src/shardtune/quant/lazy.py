"""Tensors and quantized matrices whose shapes are known and whose values are read on request."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardtune.quant.weight import FrozenWeight, WeightFormat


@dataclass(frozen=True)
class LazyTensor:
    """Slicing and transposing act on a meta tensor; `read` fetches only the elements left in that view."""

    meta: Tensor
    fetch: Callable[[Tensor], Tensor]

    @classmethod
    def computed(cls, like: Tensor, compute: Callable[[], Tensor]) -> "LazyTensor":
        def fetch(view: Tensor) -> Tensor:
            whole = compute().contiguous()
            part = whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset())
            return part.clone(memory_format=torch.contiguous_format)

        return cls(torch.empty(like.shape, dtype=like.dtype, device="meta"), fetch)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype

    def __getitem__(self, index: Any) -> "LazyTensor":
        return replace(self, meta=self.meta[index])

    def transpose(self, first: int = 0, second: int = 1) -> "LazyTensor":
        return replace(self, meta=self.meta.transpose(first, second))

    def view(self, *shape: int) -> "LazyTensor":
        return replace(self, meta=self.meta.view(shape))

    def read(self) -> Tensor:
        return self.fetch(self.meta)


@dataclass(frozen=True)
class LazyMatrix:
    """A matrix that is stored quantized, always as [outputs, inputs]."""

    rows: int
    format: WeightFormat
    read_rows: Callable[[int, int], FrozenWeight]
    # The activation order of a `reordered` format.
    read_order: Callable[[], Tensor | None] = lambda: None
    # Set for fused experts whose tensors do not tell which of their last two axes is the inputs: the shape of the
    # codes, read here as [experts, outputs, inputs], and the matrix that they are with those axes swapped.
    stacked_shape: tuple[int, ...] = ()
    swapped: Callable[[], "LazyMatrix"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.format.columns

    def __getitem__(self, rows: slice) -> "LazyMatrix":
        first, end, _ = rows.indices(self.rows)
        return LazyMatrix(
            end - first, self.format, lambda start, stop: self.read_rows(first + start, first + stop), self.read_order
        )

    def read(self) -> FrozenWeight:
        return self.read_rows(0, self.rows)

    def transpose(self) -> "LazyMatrix":
        """Return the matrix of a tensor that is stored as [.., inputs, outputs], which most formats allow for."""
        return self.swapped() if self.swapped else self

    def decoded(self) -> LazyTensor:
        """Return the matrix's values as an fp32 tensor."""
        return LazyTensor.computed(torch.empty(self.shape, device="meta"), lambda: self.read().decode())


Stored = LazyTensor | LazyMatrix
